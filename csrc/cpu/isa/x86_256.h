// What the instruction sets with 256-bit registers share. Like lanes.h, it is included inside
// their namespaces.

constexpr int kLanes = 8;
#include "cpu/isa/lanes.h"

using MatrixUnit = void;
constexpr int kMatrixTokens = 0;

// A panel takes two of the 16 registers.
constexpr int kFloatTileTokens = 6;
constexpr int float_tile_panels(int tokens) { return tokens == 1 ? 4 : tokens == 2 ? 2 : 1; }
// On Zen 3, four unbroken streams read a third faster than two, and prefetching only slows them.
constexpr int kOneTokenPanels = 4;
constexpr bool kOneTokenPrefetches = false;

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

// On a Zen 3 this takes half the time of the gather instruction.
inline Words gather(const uint32_t* table, const uint16_t* indices) {
  const auto four = [&](const uint16_t* own) {
    uint32_t first = load<uint32_t>(own), second = load<uint32_t>(own + 2);
    asm("" : "+r"(first), "+r"(second));  // Loads are the limit, so each must bring two indices.
    __m128i found = _mm_cvtsi32_si128(table[uint16_t(first)]);
    found = _mm_insert_epi32(found, table[first >> 16], 1);
    found = _mm_insert_epi32(found, table[uint16_t(second)], 2);
    return _mm_insert_epi32(found, table[second >> 16], 3);
  };
  return Words(_mm256_set_m128i(four(indices + 4), four(indices)));
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}

// Each lane of `a` and the number `b` fit 16 bits.
inline Ints multiply_shorts(Ints a, int32_t b) {
  return Ints(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi32(b & 0xFFFF)));
}

// Adds the products of the two 16-bit halves of each lane.
inline Ints add_pair_products(Ints total, Ints a, Ints b) {
  return total + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
