// Arm's i8mm as a MatrixUnit, which isa/amx.h describes. One instruction multiplies eight columns
// of two tokens and two rows, so the slab's quads are zipped in pairs first.
#pragma once

#include <arm_neon.h>

#include "cpu/kernel_table.h"

namespace lowbit {

class I8mm {
 public:
  static constexpr int kTokens = 4;
  using Dots = int32_t[kTokens][kPanelRows];

  // Both sides are signed, so `bias` is taken off each code.
  I8mm(const uint8_t* const* codes, int columns, int group_size, int bias)
      : columns_(columns), group_size_(group_size) {
    const int32x4_t flip = int32x4_t(vdupq_n_u8(bias));
    for (int panel = 0; panel < kBlockPanels; ++panel) {
      for (int octet = 0; octet < columns / 8; ++octet) {
        for (int pair = 0; pair < kRowPairs; pair += 2) {
          const uint8_t* quad = codes[panel] + octet * 2 * kLineBytes + pair * 8;
          const int32x4_t first = load<int32x4_t>(quad) ^ flip;
          const int32x4_t second = load<int32x4_t>(quad + kLineBytes) ^ flip;
          zipped_[panel][octet][pair] = vzip1q_s32(first, second);
          zipped_[panel][octet][pair + 1] = vzip2q_s32(first, second);
        }
      }
    }
  }

  __attribute__((noinline)) void multiply(int panel, const Int8Slab* x, Dots* dots) const {
    for (int column = 0; column < columns_; ++dots) {
      int32x4_t sums[kTokens / 2][kRowPairs] = {};
      const int end = column + group_size_;
      do {
        add_two_octets(sums, zipped_[panel] + column / 8, x, column);
        column += 16;
      } while (column < end);
      // A sum has two rows of one token, and then the same two of the next.
      _Pragma("GCC unroll 2") for (int t = 0; t < kTokens; t += 2) {
        _Pragma("GCC unroll 4") for (int pair = 0; pair < kRowPairs; pair += 2) {
          const int64x2_t a = int64x2_t(sums[t / 2][pair]), b = int64x2_t(sums[t / 2][pair + 1]);
          store((*dots)[t] + 2 * pair, vzip1q_s64(a, b));
          store((*dots)[t + 1] + 2 * pair, vzip2q_s64(a, b));
        }
      }
    }
  }

 private:
  static constexpr int kRowPairs = kPanelRows / 2;
  using Octet = int32x4_t[kRowPairs];

  __attribute__((always_inline)) static void add_two_octets(
      int32x4_t (&sums)[kTokens / 2][kRowPairs], const Octet* codes, const Int8Slab* x,
      int column) {
    int64x2_t inputs[2][kTokens / 2];
    _Pragma("GCC unroll 2") for (int t = 0; t < kTokens; t += 2) {
      const int64x2_t first = load<int64x2_t>(x[t].codes + column);
      const int64x2_t second = load<int64x2_t>(x[t + 1].codes + column);
      inputs[0][t / 2] = vzip1q_s64(first, second);
      inputs[1][t / 2] = vzip2q_s64(first, second);
    }
    _Pragma("GCC unroll 16") for (int i = 0; i < 2 * kRowPairs; ++i) {
      const int octet = i / kRowPairs, pair = i % kRowPairs;
      const int32x4_t rows = codes[octet][pair];
      _Pragma("GCC unroll 2") for (int t = 0; t < kTokens / 2; ++t) {
        sums[t][pair] = add_product(sums[t][pair], inputs[octet][t], rows);
      }
    }
  }

  // Written out, so that the compiler is not free to use i8mm anywhere else.
  __attribute__((always_inline)) static int32x4_t add_product(int32x4_t sums, int64x2_t inputs,
                                                              int32x4_t codes) {
    asm(".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(inputs), "w"(codes));
    return sums;
  }

  const int columns_, group_size_;
  Octet zipped_[kBlockPanels][kSlabColumns / 8];
};

}  // namespace lowbit
