// The microkernels: a few tokens times a few panels, over one slab.
//
// Each adds to sums[token][kBlockRows] one step at a time, by the same operations whatever the
// tile's shape. That is why a row's result does not depend on its batch.
#pragma once

#include "cpu/simd/dots.h"

namespace lowbit::LOWBIT_ISA {

template <class Codec, int Tokens>
struct Int8Tile {
  static constexpr int kPanels = int8_tile_panels(Tokens);
  static constexpr int kVectors = kPanels * kPanelVectors;

  static void run(const WeightSlab& slab, int panel, const Int8Slab* x, float* sums) {
    if (slab.step >= kChunkColumns) {
      for (int column = 0, index = 0; column < slab.columns; column += slab.step, ++index) {
        const int end = std::min(slab.columns, column + slab.step);
        add_step<0, kQuadsPerChunk>(slab, panel, index, column, end, x, sums);
      }
      return;
    }
    constexpr int kHalf = kQuadsPerChunk / 2;
    for (int column = 0, index = 0; column < slab.columns; column += kChunkColumns, index += 2) {
      add_step<0, kHalf>(slab, panel, index, column, column + 1, x, sums);
      add_step<kHalf, kHalf>(slab, panel, index + 1, column, column + 1, x, sums);
    }
  }

 private:
  // Takes Quads quads, from FirstQuad on, of each chunk that starts in [column, end).
  template <int FirstQuad, int Quads>
  static LOWBIT_INLINE void add_step(const WeightSlab& slab, int panel, int index, int column,
                                     int end, const Int8Slab* x, float* sums) {
    DotSum<Codec::kValueBits, Quads> dots[Tokens][kVectors];
    start_dots(dots, slab, panel, index, x);
    do {
      add_chunk<Codec, FirstQuad, Quads>(dots, slab, panel, column, x);
      column += kChunkColumns;
    } while (column < end);
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scales = slab.scales(index, panel + slab.panel_of(v), slab.lane_of(v));
      LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
        float* sum = sums + t * kBlockRows + panel * kPanelRows + v * kLanes;
        store(sum, fma(to_floats(dots[t][v].total), scales * x[t].scales[index],
                       load<Floats>(sum)));
      }
    }
  }
};

template <class Codec, int Tokens>
struct FloatTile {
  static constexpr int kPanels = float_tile_panels(Tokens);
  static constexpr int kVectors = kPanels * kPanelVectors;

  static void run(const WeightSlab& slab, int panel, const FloatSlab* x, float* sums) {
    for (int column = 0, index = 0; column < slab.columns; column += slab.step, ++index) {
      Floats dots[Tokens][kVectors] = {};
      const int end = std::min(slab.columns, column + slab.step);
      // In a run short enough to unroll, a column's place in its pair and its line is a constant.
      const int run = Codec::kBytes < 4 ? 4 : end - column;
      for (int first = column; first < end; first += run) {
        accumulate(dots, x->values + first, kSlabColumns, run, [&](int k, int v) {
          const uint8_t* codes = slab.codes[panel + slab.panel_of(v)] + first * Codec::kColumnBytes;
          if (Codec::kBytes < 4 && slab.lane_of(v) == 0 && k * Codec::kColumnBytes % kLineBytes == 0) {
            prefetch_after(codes + k * Codec::kColumnBytes, kLineBytes);
          }
          return Codec::column(codes, k, slab.lane_of(v));
        });
      }
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scales = slab.scales(index, panel + slab.panel_of(v), slab.lane_of(v));
        LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
          float* sum = sums + t * kBlockRows + panel * kPanelRows + v * kLanes;
          store(sum, fma(dots[t][v], scales * slab.unit, load<Floats>(sum)));
        }
      }
    }
  }
};

}  // namespace lowbit::LOWBIT_ISA
