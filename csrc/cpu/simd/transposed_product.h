// sums = x @ weight, for one slab of its columns. Operands: fp32 rows with a value for each of the
// weight's rows, and any weight packed as in layout.h. Tile: kFloatTileTokens by a few vectors of
// columns. Rows are summed in their order, so a token's result does not depend on its batch.
#pragma once

#include "cpu/simd/decode.h"

namespace lowbit::LOWBIT_ISA {

inline void multiply_transposed(const PackedWeight& weight, int64_t slab, const Rows& x, int tokens,
                                float* sums) {
  // The padding keeps the rows out of each other's cache sets.
  constexpr int kStride = kSlabColumns + kPanelRows;
  alignas(kLineBytes) float values[kBlockRows * kStride];
  const int columns = std::min<int64_t>(kSlabColumns, weight.layout.columns - slab * kSlabColumns);
  // For a few tokens, one panel stays in the first cache. For many, storing the sums costs more.
  const int most = tokens <= kFloatTileTokens ? kPanelRows : kBlockRows;
  std::fill_n(sums, tokens * kSlabColumns, 0.0f);
  for (int64_t row = 0; row < weight.layout.rows; row += most) {
    const int depth = std::min<int64_t>(most, weight.layout.rows - row);
    for (int own = 0; own < depth; own += kPanelRows) {
      decode_into<kStride>(weight, (row + own) / kPanelRows, slab, values + own * kStride);
    }
    for (int token = 0; token < tokens; token += kFloatTileTokens) {
      with_constant<kFloatTileTokens>(std::min(kFloatTileTokens, tokens - token), [&](auto count) {
        constexpr int kWidth = std::min(float_tile_panels(count) * kPanelRows, kChunkColumns);
        constexpr int kVectors = kWidth / kLanes;
        for (int column = 0; column < columns; column += kWidth) {
          float* own = sums + token * kSlabColumns + column;
          Floats tile[count][kVectors];
          const auto at = [&](int i) {
            return own + i / kVectors * kSlabColumns + i % kVectors * kLanes;
          };
          repeat<count * kVectors>(
              [&](int i) { tile[i / kVectors][i % kVectors] = load<Floats>(at(i)); });
          accumulate(tile, static_cast<const float*>(x.at(token, row)), x.stride, depth,
                     [&](int k, int v) {
                       return load<Floats>(values + k * kStride + column + v * kLanes);
                     });
          repeat<count * kVectors>([&](int i) { store(at(i), tile[i / kVectors][i % kVectors]); });
        }
      });
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
