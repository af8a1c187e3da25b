// sums = x @ weight, for one slab of its columns. Operands: rows with a value for each of the
// weight's rows, and any weight packed as in layout.h. Tile: kFloatTileTokens by a few vectors of
// columns. Rows are summed in their order, so a token's result does not depend on its batch.
#include "cpu/simd/decode.h"
#include "cpu/simd/parts.h"

namespace lowbit::LOWBIT_ISA {

// So many rows are decoded at a time. They lie in strips of one line's width, which a tile reads
// in order. The padding keeps the strips out of each other's cache sets.
constexpr int kDecodedRows = 128;
constexpr int kStripColumns = kLineBytes / sizeof(float);
constexpr int kStripSize = (kDecodedRows + kPanelRows) * kStripColumns;

// `next` is the following tile's rows of x, or has no data. Each strip asks for a little of them.
template <int Tokens>
__attribute__((noinline)) void add_strips(const float* values, int columns, int depth,
                                          const float* x, const Rows& next, float* sums) {
  constexpr int kWidth = std::min(float_tile_panels(Tokens) * kPanelRows, kChunkColumns);
  constexpr int kVectors = kWidth / kLanes;
  if (depth <= 0) __builtin_unreachable();
  for (int column = 0; column < columns; column += kWidth) {
    const float* strip = values + column / kStripColumns * kStripSize;
    const auto at = [&](int i) {
      return sums + i / kVectors * kSlabColumns + column + i % kVectors * kLanes;
    };
    for (int row = column; next.data && row < column + kWidth && row <= depth;
         row += kStripColumns) {
      // GCC drops a lambda that only prefetches.
      for (int t = 0; t < Tokens; ++t) __builtin_prefetch(next.at(t, row));
    }
    Floats tile[Tokens][kVectors];
    repeat<Tokens * kVectors>([&](int i) {
      tile[i / kVectors][i % kVectors] = load<Floats>(at(i));
      if (i % kPanelVectors == 0) __builtin_prefetch(at(i) + kWidth);
    });
    accumulate(tile, x, kDecodedRows, depth, [&](int k, int v) {
      return load<Floats>(strip + v / kPanelVectors * kStripSize + k * kStripColumns +
                          v % kPanelVectors * kLanes);
    });
    repeat<Tokens * kVectors>([&](int i) { store(at(i), tile[i / kVectors][i % kVectors]); });
  }
}

void multiply_transposed(const PackedWeight& weight, int64_t slab, const Rows& x, int tokens,
                         float* sums) {
  const Layout& layout = weight.layout;
  alignas(kLineBytes) float values[kSlabColumns / kStripColumns * kStripSize];
  alignas(kLineBytes) float factors[kFloatTileTokens * kDecodedRows];
  const int columns = std::min<int64_t>(kSlabColumns, layout.columns - slab * kSlabColumns);
  // For a few tokens, one panel stays in the first cache. For many, storing the sums costs more.
  const int most = tokens <= kFloatTileTokens ? kPanelRows : kDecodedRows;
  std::fill_n(sums, tokens * kSlabColumns, 0.0f);
  for (int64_t row = 0; row < layout.rows; row += most) {
    const int depth = std::min<int64_t>(most, layout.rows - row);
    for (int own = 0; own < depth; own += kPanelRows) {
      decode_into<kStripColumns, kStripSize>(weight, (row + own) / kPanelRows, slab,
                                             values + own * kStripColumns);
    }
    for (int token = 0; token < tokens; token += kFloatTileTokens) {
      const int count = std::min(kFloatTileTokens, tokens - token);
      for (int t = 0; t < count; ++t) {
        to_float(x.at(token + t, row), x.dtype, depth, factors + t * kDecodedRows);
      }
      const Rows next{token + count < tokens ? x.at(token + count, row) : nullptr, x.dtype,
                      x.stride};
      with_constant<kFloatTileTokens>(count, [&](auto constant) {
        add_strips<constant>(values, columns, depth, factors, next, sums + token * kSlabColumns);
      });
    }
  }
}

void decode(const PackedWeight& weight, int64_t panel, int64_t slab, float* values) {
  decode_into<kSlabColumns>(weight, panel, slab, values);
}

}  // namespace lowbit::LOWBIT_ISA
