// The microkernels: a few tokens times a few panels, over one slab.
//
// Each adds to sums[token][kBlockRows] one step at a time, by the same operations whatever the
// tile's shape. That is why a row's result does not depend on its batch.
#pragma once

#include "cpu/simd/weight_slab.h"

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
  // One or two tokens read fast enough for the hardware to run ahead, and hints then only slow it.
  static constexpr bool kPrefetches = Tokens > 2 && !Codec::kIsUnpacked;
  static constexpr int kPrefetchBytes = 2048;

  // Takes Quads quads, from FirstQuad on, of each chunk that starts in [column, end).
  template <int FirstQuad, int Quads>
  static LOWBIT_INLINE void add_step(const WeightSlab& slab, int panel, int index, int column,
                                     int end, const Int8Slab* x, float* sums) {
    using Sum = DotSum<Codec::kValueBits, Quads>;
    Sum dots[Tokens][kVectors];
    if (slab.has_zeros) {
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Ints offsets =
            Sum::kBias - slab.stored_zeros(index, panel + slab.panel_of(v), slab.lane_of(v));
        LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
          dots[t][v].total = multiply_shorts(offsets, x[t].steps[index].sum);
        }
      }
    } else {
      LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Ints start = splat((Sum::kBias - slab.zero) * x[t].steps[index].sum);
        LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v].total = start;
      }
    }
    do {
      const uint8_t* chunks[kPanels];
      LOWBIT_UNROLL for (int p = 0; p < kPanels; ++p) {
        chunks[p] = slab.codes[panel + p] + column * Codec::kColumnBytes;
        if constexpr (kPrefetches && FirstQuad == 0) {
          LOWBIT_UNROLL for (int byte = 0; byte < Codec::kChunkBytes; byte += kLineBytes) {
            __builtin_prefetch(chunks[p] + kPrefetchBytes + byte, 0, 1);
          }
        }
      }
      LOWBIT_UNROLL for (int q = FirstQuad; q < FirstQuad + Quads; ++q) {
        add_quad(dots, chunks, q, slab.table, x, column);
      }
      column += kChunkColumns;
    } while (column < end);
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scales = slab.scales(index, panel + slab.panel_of(v), slab.lane_of(v));
      LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
        float* sum = sums + t * kBlockRows + panel * kPanelRows + v * kLanes;
        store(sum, fma(to_floats(dots[t][v].total), scales * x[t].steps[index].scale,
                       load<Floats>(sum)));
      }
    }
  }

  template <class Sum>
  static LOWBIT_INLINE void add_quad(Sum (&dots)[Tokens][kVectors], const uint8_t* const* chunks,
                                     int quad, const uint8_t* table, const Int8Slab* x,
                                     int column) {
    Ints codes[kVectors];
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
      codes[v] = Codec::quad(chunks[WeightSlab::panel_of(v)], quad, WeightSlab::lane_of(v), table);
    }
    LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Ints inputs = splat(load<int32_t>(x[t].codes + column + quad * 4));
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v].add(codes[v], inputs, quad);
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
      // Paired codes need a run short enough to unroll, so that each column's half is a constant.
      const int run = Codec::kBytes == 1 ? 4 : end - column;
      for (int first = column; first < end; first += run) {
        accumulate(dots, x->values + first, kSlabColumns, run, [&](int k, int v) {
          const uint8_t* codes = slab.codes[panel + slab.panel_of(v)] + first * Codec::kColumnBytes;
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
