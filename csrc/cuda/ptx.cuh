// Every instruction that the kernels need beyond plain C++. tests/emulator has a twin of each, with
// which the same kernels run on a CPU.
#pragma once

#include "common.h"

#define LOWBIT_DEVICE __device__ __forceinline__
#define LOWBIT_PRAGMA(text) _Pragma(#text)
#define LOWBIT_UNROLL LOWBIT_PRAGMA(unroll)

namespace lowbit::cuda {

LOWBIT_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t memory[];
  return memory;
}

// Starts copying 16 bytes to shared memory, past L1 and the registers. Absent bytes arrive as
// zeros.
LOWBIT_DEVICE void copy_async(void* to, const void* from, bool is_present) {
  const auto address = uint32_t(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(is_present ? 16 : 0)
               : "memory");
}

LOWBIT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kInFlight commits.
template <int kInFlight>
LOWBIT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8], across a warp. With g = lane / 4 and t = lane % 4:
//   a holds rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8, each with the next column;
//   b holds column g at rows 2t and 2t + 8, each with the next row;
//   sums holds rows g, g, g + 8, g + 8 at columns 2t, 2t + 1, 2t, 2t + 1.
template <DType kType>
LOWBIT_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define LOWBIT_MMA(type)                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
               "{%0, %1, %2, %3};"                                          \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::kF16) {
    LOWBIT_MMA("f16");
  } else {
    LOWBIT_MMA("bf16");
  }
#undef LOWBIT_MMA
}

// (word & mask) | bits. With two constants, the compiler would spend two instructions.
LOWBIT_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// a * b + c on two 16-bit floats at once. Before sm_90, bf16 has no plain add.
template <DType kType>
LOWBIT_DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kType == DType::kF16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

LOWBIT_DEVICE float f16_as_float(uint16_t bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

template <DType kType>
LOWBIT_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t result;
  if constexpr (kType == DType::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

// sm_89 and later.
LOWBIT_DEVICE uint16_t round_e4m3_pair(float low, float high) {
  uint16_t result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(high), "f"(low));
  return result;
}

LOWBIT_DEVICE float from_other_lane(float value, int lane_xor) {
  return __shfl_xor_sync(0xffffffff, value, lane_xor);
}

// From sm_90, a kernel may be launched while the one before it still runs: see Launch::may_overlap.
LOWBIT_DEVICE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

LOWBIT_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace lowbit::cuda
