// AVX2 with FMA and F16C. isa/lanes.h says what this header must provide.
#pragma once

#include <immintrin.h>

#include <algorithm>

#include "common.h"

namespace lowbit::avx2 {

constexpr int kLanes = 8;
#include "cpu/isa/lanes.h"

// A panel takes two of the 16 registers.
constexpr int kInt8TileTokens = 4;
constexpr int kFloatTileTokens = 6;
constexpr int int8_tile_panels(int tokens) { return tokens <= 2 ? 2 : 1; }
constexpr int float_tile_panels(int tokens) { return tokens <= 2 ? 2 : 1; }
constexpr int kInt8UnpackFromTokens = 32;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline float max_lane(Floats a) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

inline __m128i load_low(const void* from) { return _mm_loadu_si64(from); }
inline Ints load_u8(const void* from) { return Ints(_mm256_cvtepu8_epi32(load_low(from))); }
inline Ints load_i8(const void* from) { return Ints(_mm256_cvtepi8_epi32(load_low(from))); }
inline Ints load_u16(const void* from) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
inline Floats from_f16(Halves a) { return _mm256_cvtph_ps(__m128i(a)); }

inline __m128i low_half(Ints a) { return _mm256_castsi256_si128(__m256i(a)); }
inline __m128i high_half(Ints a) { return _mm256_extracti128_si256(__m256i(a), 1); }

// Works on the whole panel, so that the compiler shares the work between its two vectors.
inline Halves paired_e4m3_as_f16(const uint8_t* pairs, bool second, int lane) {
  const __m256i both = load<__m256i>(pairs);
  const __m256i moved =
      second ? _mm256_srai_epi16(both, 1) : _mm256_maddubs_epi16(_mm256_set1_epi16(128), both);
  const Ints bits = Ints(moved & _mm256_set1_epi16(kE4M3InF16));
  return Halves(lane == 0 ? low_half(bits) : high_half(bits));
}

inline void store_i8(void* to, Ints a) {
  const __m128i shorts = _mm_packs_epi32(low_half(a), high_half(a));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}
inline void store_u16(void* to, Ints a) { store(to, _mm_packus_epi32(low_half(a), high_half(a))); }
inline void store_f16(void* to, Floats a) {
  store(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}

// Each lane of `a` and the number `b` fit 16 bits.
inline Ints multiply_shorts(Ints a, int32_t b) {
  return Ints(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi32(b & 0xFFFF)));
}

// Products add up in 16 bits for as long as they cannot overflow, and only then are widened.
// Eight-bit codes would saturate a single product, so they are centred and lend their sign.
template <int Bits, int Quads>
struct DotSum {
  static constexpr int kBias = Bits == 8 ? 128 : 0;
  static constexpr int kRun = std::clamp(128 >> Bits, 1, Quads);
  Ints total;
  __m256i partial;

  void add(Ints codes, Ints inputs, int quad) {
    __m256i products;
    if constexpr (Bits == 8) {
      const __m256i centred = __m256i(codes) ^ _mm256_set1_epi8(-128);
      products = _mm256_maddubs_epi16(_mm256_abs_epi8(centred),
                                      _mm256_sign_epi8(__m256i(inputs), centred));
    } else {
      products = _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
    }
    // Given intrinsics, GCC regroups these additions into a tree that spills.
    if (quad % kRun == 0) {
      partial = products;
    } else {
      asm("vpaddw %1, %0, %0" : "+x"(partial) : "x"(products));
    }
    if (quad % kRun == kRun - 1) {
      const __m256i widened = _mm256_madd_epi16(partial, _mm256_set1_epi16(1));
      asm("vpaddd %1, %2, %0" : "=x"(total) : "xm"(total), "x"(widened));
    }
  }
};

}  // namespace lowbit::avx2
