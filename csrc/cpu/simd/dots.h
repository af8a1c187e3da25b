// The exact integer part of a group: a few tokens' codes times those of a few panels.
#pragma once

#include "cpu/simd/weight_slab.h"

namespace lowbit::LOWBIT_ISA {

template <class Sum, int Tokens, int Vectors>
LOWBIT_INLINE void start_dots(Sum (&dots)[Tokens][Vectors], const WeightSlab& slab, int panel,
                              int index, const Int8Slab* x) {
  if (slab.has_zeros) {
    repeat<Vectors>([&](int v) {
      const Ints offsets =
          Sum::kBias - slab.stored_zeros(index, panel + slab.panel_of(v), slab.lane_of(v));
      repeat<Tokens>(
          [&](int t) { dots[t][v].total = multiply_shorts(offsets, x[t].starts[index]); });
    });
  } else {
    repeat<Tokens>([&](int t) {
      const Ints start = splat(x[t].starts[index]);
      repeat<Vectors>([&](int v) { dots[t][v].total = start; });
    });
  }
}

// Adds Quads quads, from FirstQuad on, of the chunk that starts at `column`.
template <class Codec, int FirstQuad, int Quads, Prefetch Into, class Sum, int Tokens, int Vectors>
LOWBIT_INLINE void add_chunk(Sum (&dots)[Tokens][Vectors], const WeightSlab& slab, int panel,
                             int column, const Int8Slab* x) {
  const uint8_t* chunks[Vectors / kPanelVectors];
  LOWBIT_UNROLL for (int p = 0; p < Vectors / kPanelVectors; ++p) {
    chunks[p] = slab.codes[panel + p] + column * Codec::kColumnBytes;
    if (FirstQuad == 0) prefetch_after<Into>(chunks[p], Codec::kChunkBytes);
  }
  LOWBIT_UNROLL for (int q = FirstQuad; q < FirstQuad + Quads; ++q) {
    Ints codes[Vectors];
    repeat<Vectors>([&](int v) {
      codes[v] = Codec::quad(chunks[slab.panel_of(v)], q, slab.lane_of(v), slab.table);
      if (Tokens > 1) codes[v] = held(codes[v]);
    });
    repeat<Tokens>([&](int t) {
      const int8_t* own = x[t].codes + column;
      constexpr bool kIsIndexed = requires { Sum::kIndexesInputs; };
      const Ints inputs =
          kIsIndexed ? load<Ints>(own + q / 4 * 16) : splat(load<int32_t>(own + q * 4));
      repeat<Vectors>([&](int v) { dots[t][v].add(codes[v], inputs, q); });
    });
  }
}

}  // namespace lowbit::LOWBIT_ISA
