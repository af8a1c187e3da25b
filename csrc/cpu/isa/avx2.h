// AVX2 with FMA and F16C. isa/lanes.h says what this header must provide.
#pragma once

#include <immintrin.h>

#include <algorithm>

#include "common.h"

namespace lowbit::avx2 {

#include "cpu/isa/x86_256.h"

constexpr int kInt8TileTokens = 4;
constexpr int kUnpackedTileTokens = kInt8TileTokens;
constexpr int kStreamingTileTokens = kInt8TileTokens;
constexpr int int8_tile_panels(int tokens) { return tokens <= 2 ? 2 : 1; }
constexpr int kNarrowestSum = 4;
constexpr int kInt8UnpackFromTokens = 12;

// Products add up in 16 bits for as long as they cannot overflow, and only then are widened.
// Beside eight-bit codes, even one pair of products overflows unless its inputs are limited.
template <int Bits, int Quads>
struct DotSum {
  static constexpr int kBias = 0;
  static constexpr bool kLimitsPairs = Bits == 8;
  static constexpr int kRun = std::clamp(128 >> Bits, 1, Quads);
  Ints total;
  __m256i partial;

  void add(Ints codes, Ints inputs, int quad) {
    const __m256i products = _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
    // Given intrinsics, GCC regroups these additions into a tree that spills. With a member as the
    // operand, it keeps all the sums in memory.
    if (quad % kRun == 0) {
      partial = products;
    } else {
      __m256i sum = partial;
      asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));
      partial = sum;
    }
    if (quad % kRun == kRun - 1) {
      const __m256i widened = _mm256_madd_epi16(partial, _mm256_set1_epi16(1));
      Ints sum = total;
      asm("vpaddd %1, %2, %0" : "=x"(sum) : "xm"(sum), "x"(widened));
      total = sum;
    }
  }
};

}  // namespace lowbit::avx2
