// AVX2 with the 256-bit VNNI dot product. isa/lanes.h says what this header must provide.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace lowbit::avx_vnni {

#include "cpu/isa/x86_256.h"

// Ten sums cover the dot product's latency, and leave registers for unpacking.
constexpr int kInt8TileTokens = 5;
constexpr int kUnpackedTileTokens = kInt8TileTokens;
constexpr int kStreamingTileTokens = kInt8TileTokens;
constexpr int int8_tile_panels(int tokens) { return tokens <= 2 ? 2 : 1; }
constexpr int kNarrowestSum = 8;
constexpr int kInt8UnpackFromTokens = 32;

template <int Bits, int Quads>
struct DotSum {
  static constexpr int kBias = 0;
  Ints total;

  void add(Ints codes, Ints inputs, int /*quad*/) {
    total = Ints(_mm256_dpbusd_avx_epi32(__m256i(total), __m256i(codes), __m256i(inputs)));
  }
};

}  // namespace lowbit::avx_vnni
