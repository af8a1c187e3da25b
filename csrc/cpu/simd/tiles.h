// The microkernels. Each adds one slab's product to sums[token][kBlockRows] a group at a time, by
// the same operations whatever its shape, so that a row's result does not depend on its batch.
#pragma once

#include "cpu/simd/dots.h"
#include "cpu/simd/slab_factors.h"

namespace lowbit::LOWBIT_ISA {

// Operands: Tokens Int8Slabs, and integer codes in quads, as layout.h or unpack_bytes leaves them.
// Tile: Tokens by kPanels panels. kPanels must divide kBlockPanels, and kChunkColumns the columns.
// With a GroupSize it is the tile for many tokens, whose codes are in the cache already. It has no
// register to spare for a size that varies.
template <class Codec, int Tokens, int GroupSize = 0>
struct Int8Tile {
  static constexpr int kPanels = int8_tile_panels(Tokens);
  static constexpr int kVectors = kPanels * kPanelVectors;
  static constexpr Prefetch kPrefetch = GroupSize ? Prefetch::kNone : Prefetch::kSecondLevel;

  static LOWBIT_INLINE void run(const WeightSlab& slab, const FlatScales& scales, int panel,
                                const Int8Slab* x, float* sums) {
    sums += panel * kPanelRows;
    Floats totals[Tokens][kVectors];
    repeat<Tokens>([&](int t) {
      repeat<kVectors>(
          [&](int v) { totals[t][v] = load<Floats>(sums + t * kBlockRows + v * kLanes); });
    });
    const int size = GroupSize ? GroupSize : slab.group_size, columns = slab.columns;
    for (int column = 0, index = 0; column < columns; column += std::max(size, kChunkColumns)) {
      const int end = size <= kChunkColumns ? column : std::min(columns, column + size);
      if (size >= kChunkColumns) {
        add_group<0, kQuadsPerChunk>(slab, scales, panel, index++, column, end, x, totals);
      } else {
        constexpr int kHalf = kQuadsPerChunk / 2;
        add_group<0, kHalf>(slab, scales, panel, index++, column, end, x, totals);
        add_group<kHalf, kHalf>(slab, scales, panel, index++, column, end, x, totals);
      }
    }
    repeat<Tokens>([&](int t) {
      repeat<kVectors>([&](int v) { store(sums + t * kBlockRows + v * kLanes, totals[t][v]); });
    });
  }

 private:
  // Takes Quads quads, from FirstQuad on, of the chunk at `column` and of any others before `end`.
  template <int FirstQuad, int Quads>
  static LOWBIT_INLINE void add_group(const WeightSlab& slab, const FlatScales& scales, int panel,
                                      int index, int column, int end, const Int8Slab* x,
                                      Floats (&totals)[Tokens][kVectors]) {
    DotSum<Codec::kValueBits, Quads> dots[Tokens][kVectors];
    start_dots(dots, slab, panel, index, x);
    do {
      add_chunk<Codec, FirstQuad, Quads, kPrefetch>(dots, slab, panel, column, x);
      column += kChunkColumns;
    } while (column < end);
    repeat<kVectors>([&](int v) {
      const Floats factors = scales.at(index, panel * kPanelVectors + v);
      repeat<Tokens>([&](int t) {
        totals[t][v] = fma(to_floats(dots[t][v].total), factors * x[t].scales[index], totals[t][v]);
      });
    });
  }
};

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
