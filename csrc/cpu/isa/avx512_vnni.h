// AVX-512 with the VNNI dot product. isa/lanes.h says what this header must provide.
#pragma once

#include <immintrin.h>

#include "common.h"
#include "cpu/isa/amx.h"

namespace lowbit::avx512_vnni {

using MatrixUnit = Amx;
constexpr int kMatrixTokens = Amx::kTokens;

constexpr int kLanes = 16;
#include "cpu/isa/lanes.h"

// Twelve integer sums and their twelve totals leave registers for unpacking and scaling.
constexpr int kInt8TileTokens = 6;
// An Ice Lake broadcasts only one input in a cycle, so a wider tile is faster once nothing is
// unpacked.
constexpr int kUnpackedTileTokens = 3;
constexpr int kFloatTileTokens = 6;
constexpr int int8_tile_panels(int tokens) { return tokens <= 3 ? 4 : 2; }
constexpr int float_tile_panels(int /*tokens*/) { return 4; }
constexpr int kNarrowestSum = 8;
constexpr int kInt8UnpackFromTokens = 17;
constexpr int kStreamingTileTokens = 8;  // Some totals spill, which costs less than a second tile.
constexpr int kOneTokenPanels = 4;
constexpr bool kOneTokenPrefetches = true;  // Worth up to a third on Zen 4.

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline float max_lane(Floats a) { return _mm512_reduce_max_ps(a); }

inline Ints load_u8(const void* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
inline Ints load_i8(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
inline Ints load_u16(const void* from) { return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
inline Floats from_f16(Halves a) { return _mm512_cvtph_ps(__m256i(a)); }

inline Halves paired_e4m3_as_f16(const uint8_t* pairs, bool second, int lane) {
  return e4m3_as_f16(high_bytes(pairs, second, lane));
}

inline void store_i8(void* to, Ints a) { store(to, _mm512_cvtepi32_epi8(__m512i(a))); }
inline void store_u16(void* to, Ints a) { store(to, _mm512_cvtepi32_epi16(__m512i(a))); }
inline void store_f16(void* to, Floats a) {
  store(to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

inline Words gather(const uint32_t* table, const uint16_t* indices) {
  Words index = Words(load_u16(indices));
#if defined(__AVX512F__)
  return Words(_mm512_i32gather_epi32(__m512i(index), table, 4));
#else  // Emulated, for the tests.
  for (int i = 0; i < kLanes; ++i) index[i] = table[index[i]];
  return index;
#endif
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(bytes)));
}

// Each lane of `a` and the number `b` fit 16 bits.
inline Ints multiply_shorts(Ints a, int32_t b) {
  return Ints(_mm512_madd_epi16(__m512i(a), _mm512_set1_epi32(b & 0xFFFF)));
}

// Adds the products of the two 16-bit halves of each lane.
inline Ints add_pair_products(Ints total, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
#else  // Emulated, for the tests.
  return total + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
}

template <int Bits, int Quads>
struct DotSum {
  static constexpr int kBias = 0;
  Ints total;

  // The intrinsic makes GCC copy the sum to another register and back. With the member itself
  // as the operand, it keeps all the sums in memory.
  void add(Ints codes, Ints inputs, int /*quad*/) {
#if defined(__AVX512VNNI__)
    Ints sum = total;
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
    total = sum;
#else  // Emulated, for the tests.
    total = Ints(_mm512_dpbusd_epi32(__m512i(total), __m512i(codes), __m512i(inputs)));
#endif
  }
};

}  // namespace lowbit::avx512_vnni
