// SIMDe's versions of the intrinsics beyond AVX2, and the few that it lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

namespace lanewise {

template <class Element>
struct Of {
  typedef Element Lanes __attribute__((vector_size(16 * sizeof(Element))));
};

template <class From, class To, class Result, class Vector>
Result convert(Vector a) {
  return Result(__builtin_convertvector(typename Of<From>::Lanes(a), typename Of<To>::Lanes));
}

inline float largest(__m512 a) {
  for (int lane = 1; lane < 16; ++lane) a[0] = a[0] > a[lane] ? a[0] : a[lane];
  return a[0];
}

}  // namespace lanewise

#define _mm512_cvtepi32_epi16 lanewise::convert<int32_t, int16_t, __m256i>
#define _mm512_cvtepi32_epi8 lanewise::convert<int32_t, int8_t, __m128i>
#define _mm512_cvtepi8_epi32 lanewise::convert<int8_t, int32_t, __m512i>
#define _mm512_cvtepu16_epi32 lanewise::convert<uint16_t, int32_t, __m512i>
#define _mm512_cvtepu8_epi32 lanewise::convert<uint8_t, int32_t, __m512i>
#define _mm512_cvtph_ps lanewise::convert<_Float16, float, __m512>
#define _mm512_reduce_max_ps lanewise::largest
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, to_nearest) lanewise::convert<float, _Float16, __m256i>(a)
#undef _mm512_madd_epi16  // SIMDe 0.7.4 gives this alias the masked form's arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
