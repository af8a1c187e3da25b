// Expands the chunks of a narrow codebook (layout.h) by byte permutes, 64 indices at a time, where
// a gather takes 16. Only a processor with VBMI may call this.
#pragma once

#include <immintrin.h>

#include "cpu/layout.h"

#define LOWBIT_VBMI __attribute__((target("avx512vbmi")))

namespace lowbit::avx512_vnni {

template <int Parts, int Entries>
class PermutedVectors {
 public:
  LOWBIT_VBMI static void expand(const Codebook& given, const uint8_t* chunk, int columns,
                                 uint8_t* to) {
    const Codebook book = given;  // The stores below could change it, for all the compiler knows.
    const int chunk_bytes = book.chunk_bytes();
    for (int column = 0; column < columns; column += kChunkColumns, to += 4 * kLineBytes) {
      const Pair first = look_up<0>(book.narrow_entries, chunk);
      Words bytes[4];  // Byte j of every row's word.
      if constexpr (Parts == 1) {
        for (int j = 0; j < 4; ++j) bytes[j] = first.bytes[j / 2] >> j % 2 * 2 & 0x33333333;
      } else {
        const Pair second = look_up<1>(book.narrow_entries, chunk);
        for (int j = 0; j < 4; j += 2) {
          const Words low = first.bytes[j / 2], high = second.bytes[j / 2];
          bytes[j] = (low & 0x0F0F0F0F) | (high << 4 & 0xF0F0F0F0);
          bytes[j + 1] = (low >> 4 & 0x0F0F0F0F) | (high & 0xF0F0F0F0);
        }
      }
      chunk += chunk_bytes;
      store_lines(bytes, book.has_signs ? load<Words>(chunk - kLineBytes) : Words{}, to);
    }
  }

 private:
  using Words = uint32_t __attribute__((vector_size(64)));
  static constexpr int kHighBits = Entries == 256 ? 0 : 2 / Parts;
  static constexpr int kLevels = __builtin_ctz(Entries / 64);

  struct Pair {
    Words bytes[2];
  };

  // Both bytes of the entries of one part. They come as [row / 4][octet][row % 4], so that
  // interleaving within 128 bits gives each octet's line.
  template <int Part>
  LOWBIT_VBMI static Pair look_up(const uint8_t* entries, const uint8_t* chunk) {
    constexpr Words kOctets = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
    constexpr Words kRows = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    const Words places = kOctets * Parts + Part;
    const __m512i low = _mm512_permutex2var_epi32(load<__m512i>(chunk), __m512i(places * 4 + kRows),
                                                  load<__m512i>(chunk + (Parts - 1) * kLineBytes));
    // Where each bit of the indices is set, from the seventh on.
    __mmask64 bits[4] = {_mm512_test_epi8_mask(low, _mm512_set1_epi8(64)),
                         _mm512_movepi8_mask(low)};
    for (int bit = 0; bit < kLevels - 2; ++bit) {
      const __m512i high = _mm512_permutexvar_epi32(
          __m512i(kRows), _mm512_castsi128_si512(load<__m128i>(chunk + Parts * kLineBytes)));
      bits[2 + bit] =
          _mm512_test_epi8_mask(high, __m512i(0x01010101 << (places * kHighBits + bit)));
    }
    return {Words(select<kLevels>(entries, low, bits)),
            Words(select<kLevels>(entries + Entries, low, bits))};
  }

  // From 64 << Level entries.
  template <int Level>
  LOWBIT_VBMI static __m512i select(const uint8_t* entries, __m512i low, const __mmask64* bits) {
    if constexpr (Level == 1) {
      const __m512i first = _mm512_permutexvar_epi8(low, load<__m512i>(entries));
      return _mm512_mask_permutexvar_epi8(first, bits[0], low, load<__m512i>(entries + 64));
    } else {
      return _mm512_mask_blend_epi8(bits[Level - 1], select<Level - 1>(entries, low, bits),
                                    select<Level - 1>(entries + (32 << Level), low, bits));
    }
  }

  LOWBIT_VBMI static void store_lines(const Words (&bytes)[4], Words signs, uint8_t* to) {
    const __m512i a = __m512i(bytes[0]), b = __m512i(bytes[1]);
    const __m512i c = __m512i(bytes[2]), d = __m512i(bytes[3]);
    const __m512i starts[] = {_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)};
    const __m512i ends[] = {_mm512_unpacklo_epi8(c, d), _mm512_unpackhi_epi8(c, d)};
    for (int octet = 0; octet < 4; ++octet) {
      const __m512i start = starts[octet / 2], end = ends[octet / 2];
      const __m512i line =
          octet % 2 ? _mm512_unpackhi_epi16(start, end) : _mm512_unpacklo_epi16(start, end);
      store(to + octet * kLineBytes, Words(line) | (signs << (3 - octet) & 0x88888888));
    }
  }
};

// Null if the processor or the codebook does not suit.
inline decltype(&PermutedVectors<1, 256>::expand) expansion_by_permutes(const Codebook& book) {
  if (!book.narrow_entries || !__builtin_cpu_supports("avx512vbmi")) return nullptr;
  if (book.narrow_count == 1024) return PermutedVectors<1, 1024>::expand;
  if (book.narrow_count == 512) {
    return book.has_halves ? PermutedVectors<2, 512>::expand : PermutedVectors<1, 512>::expand;
  }
  return book.has_halves ? PermutedVectors<2, 256>::expand : PermutedVectors<1, 256>::expand;
}

}  // namespace lowbit::avx512_vnni
