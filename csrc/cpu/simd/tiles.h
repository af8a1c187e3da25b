// The microkernels. Each adds one slab's product to sums[token][kBlockRows] a group at a time, by
// the same operations whatever its shape, so that a row's result does not depend on its batch.
#pragma once

#include "cpu/simd/dots.h"
#include "cpu/simd/spans.h"

namespace lowbit::LOWBIT_ISA {

// Operands: Tokens Int8Slabs, and integer codes in quads, as layout.h or unpack_bytes leaves them.
// Tile: Tokens by kPanels panels. kPanels must divide kBlockPanels, and kChunkColumns the columns.
// With a GroupSize it is the tile for many tokens, whose codes are in the cache already. It has no
// register to spare for a size that varies.
template <class Codec, int Tokens, int GroupSize = 0, bool IntegerScales = false>
struct Int8Tile {
  static constexpr int kPanels = int8_tile_panels(Tokens);
  static constexpr int kVectors = kPanels * kPanelVectors;
  static constexpr Prefetch kPrefetch = GroupSize ? Prefetch::kNone : Prefetch::kSecondLevel;
  using Totals = SpanTotals<Tokens, kVectors, IntegerScales>;

  static LOWBIT_INLINE void run(const WeightSlab& slab, const Int8Factors& factors, int panel,
                                const Int8Slab* x, float* sums) {
    sums += panel * kPanelRows;
    const int first = panel * kPanelVectors;
    if (IntegerScales) add_integer_minimums<Tokens, kVectors>(slab, factors, first, x, sums);
    const int size = GroupSize ? GroupSize : slab.group_size;
    for (int column = 0, index = 0; column < slab.columns;) {
      const int start = column, stop = std::min(slab.columns, column + Totals::kColumns);
      Totals totals;
      const auto add = [&](const auto& dots) {
        repeat<kVectors>([&](int v) {
          const auto scales = held(factors.for_totals<IntegerScales>(index, first + v));
          repeat<Tokens>([&](int t) { totals.add(t, v, dots[t][v].total, scales); });
        });
        ++index;
      };
      do {
        if (size >= kChunkColumns) {
          const int end = size == kChunkColumns ? column : std::min(stop, column + size);
          multiply_group<0, kQuadsPerChunk>(slab, panel, index, column, end, x, add);
        } else {
          constexpr int kHalf = kQuadsPerChunk / 2;
          multiply_group<0, kHalf>(slab, panel, index, column, column, x, add);
          multiply_group<kHalf, kHalf>(slab, panel, index, column, column, x, add);
        }
        column += std::max(size, kChunkColumns);
      } while (size < Totals::kColumns && column < stop);
      totals.add_to(sums, x, start, factors.outer[0] + first);
    }
  }

 private:
  // Takes Quads quads, from FirstQuad on, of the chunk at `column` and of any others before `end`.
  template <int FirstQuad, int Quads, class Use>
  static LOWBIT_INLINE void multiply_group(const WeightSlab& slab, int panel, int index, int column,
                                           int end, const Int8Slab* x, const Use& use) {
    DotSum<Codec::kValueBits, Quads> dots[Tokens][kVectors];
    start_dots(dots, slab, panel, index, x);
    do {
      add_chunk<Codec, FirstQuad, Quads, kPrefetch>(dots, slab, panel, column, x);
      column += kChunkColumns;
    } while (column < end);
    use(dots);
  }
};

// Operands: as Int8Tile's for many tokens, with the dot products that a MatrixUnit has left.
// Tile: kMatrixTokens by one panel.
template <class Codec, int Tokens, bool IntegerScales>
__attribute__((noinline, flatten)) void add_matrix_dots(
    const WeightSlab& slab, const Int8Factors& factors, int panel,
    const int32_t (*products)[Tokens][kPanelRows], const Int8Slab* x, float* sums) {
  sums += panel * kPanelRows;
  const int first = panel * kPanelVectors;
  using Totals = SpanTotals<Tokens, kPanelVectors, IntegerScales>;
  if (IntegerScales) add_integer_minimums<Tokens, kPanelVectors>(slab, factors, first, x, sums);
  for (int start = 0; start < slab.columns; start += Totals::kColumns) {
    const int stop = std::min(slab.columns, start + Totals::kColumns);
    Totals totals;
    for (int index = slab.groups_in(start); index < slab.groups_in(stop); ++index) {
      repeat<Tokens>([&](int t) {
        DotSum<Codec::kValueBits, kQuadsPerChunk> starts[1][kPanelVectors];
        start_dots(starts, slab, panel, index, x + t);
        repeat<kPanelVectors>([&](int v) {
          const Ints dots = starts[0][v].total + load<Ints>(products[index][t] + v * kLanes);
          totals.add(t, v, dots, factors.for_totals<IntegerScales>(index, first + v));
        });
      });
    }
    totals.add_to(sums, x, start, factors.outer[0] + first);
  }
}

// Operands: Tokens FloatSlabs, and float codes by column, as layout.h or unpack_floats leaves them.
// Tile: Tokens by kPanels panels. kPanels must divide kBlockPanels, and 4 the columns.
template <class Codec, int Tokens>
struct FloatTile {
  static constexpr int kPanels = float_tile_panels(Tokens);
  static constexpr int kVectors = kPanels * kPanelVectors;
  static constexpr bool kIsNarrow = Codec::kColumnBytes < kLineBytes;
  static constexpr bool kPrefetches = kIsNarrow && (Tokens > 1 || kOneTokenPrefetches);

  static LOWBIT_INLINE void run(const WeightSlab& slab, const FlatScales& scales, int panel,
                                const FloatSlab* x, float* sums) {
    for (int column = 0, index = 0; column < slab.columns; column += slab.group_size, ++index) {
      Floats dots[Tokens][kVectors] = {};
      const int end = std::min(slab.columns, column + slab.group_size);
      // In a run short enough to unroll, a column's place in its pair and its line is a constant.
      const int run = kIsNarrow ? 4 : end - column;
      for (int first = column; first < end; first += run) {
        accumulate(dots, x->values + first, kSlabColumns, run, [&](int k, int v) {
          const uint8_t* codes = slab.codes[panel + slab.panel_of(v)] + first * Codec::kColumnBytes;
          const int byte = k * Codec::kColumnBytes;
          if (kPrefetches && slab.lane_of(v) == 0 && byte % kLineBytes == 0) {
            prefetch_after(codes + byte, kLineBytes);
          }
          return Codec::column(codes, k, slab.lane_of(v), slab.table);
        });
      }
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats factors = scales.at(index, panel * kPanelVectors + v) * slab.unit;
        LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
          float* sum = sums + t * kBlockRows + panel * kPanelRows + v * kLanes;
          store(sum, fma(dots[t][v], factors, load<Floats>(sum)));
        }
      }
    }
  }
};

}  // namespace lowbit::LOWBIT_ISA
