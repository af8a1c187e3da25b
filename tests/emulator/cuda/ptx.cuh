// The twin of csrc/cuda/ptx.cuh, written from the PTX manual's definitions.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "common.h"
#include "threads.h"

#define __global__
#define __launch_bounds__(...)
#define LOWBIT_DEVICE inline
#define LOWBIT_PRAGMA(text)
#define LOWBIT_UNROLL

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

namespace lowbit::cuda {

using emulator::commit_copies;
using emulator::shared_memory;

template <DType kType>
using Float16 = std::conditional_t<kType == DType::kF16, c10::Half, c10::BFloat16>;

template <DType kType>
float half_of(uint32_t pair, int which) {
  return std::bit_cast<Float16<kType>>(uint16_t(pair >> 16 * which));
}

inline void copy_async(void* to, const void* from, bool is_present) {
  alignas(16) static const char kZeros[16] = {};
  emulator::start_copy(to, is_present ? from : kZeros);
}

template <int kInFlight>
void wait_for_copies() {
  emulator::wait_for_copies(kInFlight);
}

template <DType kType>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t pairs[] = {a[0], a[1], a[2], a[3], b0, b1};
  emulator::Registers mine;
  for (int i = 0; i < 12; ++i) mine.values[i] = half_of<kType>(pairs[i / 2], i % 2);
  const emulator::Registers* lanes = emulator::exchange(mine);
  const int group = threadIdx.x % 32 / 4, in_group = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const int row = group + i / 2 * 8, column = 2 * in_group + i % 2;
    for (int k = 0; k < 16; ++k) {
      const float left = lanes[row % 8 * 4 + k % 8 / 2].values[k / 8 * 4 + row / 8 * 2 + k % 2];
      const float right = lanes[column * 4 + k % 8 / 2].values[8 + k / 8 * 2 + k % 2];
      sums[i] += left * right;
    }
  }
}

inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) | bits;
}

template <DType kType>
uint32_t round_pair(float low, float high) {
  return Float16<kType>(low).x | uint32_t(Float16<kType>(high).x) << 16;
}

template <DType kType>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto at = [&](int i) {
    return std::fma(half_of<kType>(a, i), half_of<kType>(b, i), half_of<kType>(c, i));
  };
  return round_pair<kType>(at(0), at(1));
}

inline float f16_as_float(uint16_t bits) { return half_of<DType::kF16>(bits, 0); }

inline uint16_t round_e4m3_pair(float low, float high) {
  const auto code = [](float x) { return c10::Float8_e4m3fn(std::clamp(x, -448.f, 448.f)).x; };
  return code(low) | code(high) << 8;
}

inline float from_other_lane(float value, int lane_xor) {
  return emulator::exchange({{value}})[threadIdx.x % 32 ^ lane_xor].values[0];
}

inline void allow_next_launch() {}
inline void wait_for_previous_launch() {}

}  // namespace lowbit::cuda
