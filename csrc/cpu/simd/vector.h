// Vector helpers written once over the instruction set that LOWBIT_ISA names.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "cpu/layout.h"
#include LOWBIT_ISA_HEADER

// Tiles keep their sums in registers only if every loop over them is unrolled and inlined.
#define LOWBIT_UNROLL _Pragma("GCC unroll 32")
#define LOWBIT_INLINE inline __attribute__((always_inline))

namespace lowbit::LOWBIT_ISA {

constexpr int kPanelVectors = kPanelRows / kLanes;

// Calls body(0) to body(Count - 1). GCC unrolls a loop too late to keep an array that it indexes in
// registers across a branch.
template <int Count, class Body>
LOWBIT_INLINE void repeat(const Body& body) {
  if constexpr (Count > 0) {
    repeat<Count - 1>(body);
    body(Count - 1);
  }
}

// Calls body(std::integral_constant<int, count>) for a count from 1 to Max.
template <int Max, class Body>
LOWBIT_INLINE void with_constant(int count, const Body& body) {
  if (count == Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

template <class Body>
LOWBIT_INLINE void with_group_size(int size, const Body& body) {
  with_constant<4>(__builtin_ctz(size / kMinGroupSize) + 1, [&](auto number) {
    body(std::integral_constant<int, kMinGroupSize << (number - 1)>{});
  });
}

template <class Body>
LOWBIT_INLINE void with_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kF32: return body(std::integral_constant<DType, DType::kF32>{});
    case DType::kF16: return body(std::integral_constant<DType, DType::kF16>{});
    case DType::kBF16: return body(std::integral_constant<DType, DType::kBF16>{});
  }
}

// Keeps it in a register. Otherwise GCC loads it again for each use, and loads limit a wide tile.
template <class Vector>
LOWBIT_INLINE Vector held(Vector a) {
#if defined(__AVX512VNNI__)
  asm("" : "+v"(a));
#endif
  return a;
}

inline Floats to_floats(Ints a) { return __builtin_convertvector(a, Floats); }

template <class Vector>
inline Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
inline auto sum_lanes(Vector a) {
  auto total = a[0];
  LOWBIT_UNROLL for (int lane = 1; lane < kLanes; ++lane) total += a[lane];
  return total;
}

inline Ints lane_numbers() {
  Ints numbers{};
  LOWBIT_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Lane i of the result is lane From(i) of `a` and `b`, one after the other.
template <auto From, int... Lane>
LOWBIT_INLINE Ints shuffled(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, From(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{From(Lane)...});
#endif
}

template <int First, int Run>
constexpr int every_other_lane(int lane) {
  return (First + lane / Run * 2) * Run + lane % Run;
}

// Every other run of so many lanes.
template <int First, int Run = 1>
LOWBIT_INLINE Ints every_other(Ints a, Ints b) {
  return shuffled<every_other_lane<First, Run>>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Half, int Run>
constexpr int interleaved_lane(int lane) {
  const int run = lane % 4 / Run;
  return run % 2 * kLanes + lane / 4 * 4 + Half * 2 + run / 2 + lane % Run;
}

// Within every four lanes, runs from one half of `a` and of `b` in turn.
template <int Half, int Run>
LOWBIT_INLINE Ints interleaved(Ints a, Ints b) {
  return shuffled<interleaved_lane<Half, Run>>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result combines all the lanes of vectors[i].
template <int Count = kLanes, class Combine>
LOWBIT_INLINE Ints fold_lanes(const Ints* vectors, const Combine& combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const Ints a = fold_lanes<Count / 2>(vectors, combine);
    const Ints b = fold_lanes<Count / 2>(vectors + Count / 2, combine);
    return combine(every_other<0>(a, b), every_other<1>(a, b));
  }
}

template <int Count = kLanes>
LOWBIT_INLINE int32_t largest_lane(Ints a) {
  if constexpr (Count == 1)
    return a[0];
  else
    return largest_lane<Count / 2>(max(every_other<0>(a, a), every_other<1>(a, a)));
}

// Squares of four come first, since shuffles within 128 bits are the cheapest.
LOWBIT_INLINE void transpose(Ints (&square)[kLanes]) {
  LOWBIT_UNROLL for (int first = 0; first < kLanes; first += 4) {
    Ints* own = square + first;
    const Ints low[] = {interleaved<0, 1>(own[0], own[1]), interleaved<0, 1>(own[2], own[3])};
    const Ints high[] = {interleaved<1, 1>(own[0], own[1]), interleaved<1, 1>(own[2], own[3])};
    own[0] = interleaved<0, 2>(low[0], low[1]);
    own[1] = interleaved<1, 2>(low[0], low[1]);
    own[2] = interleaved<0, 2>(high[0], high[1]);
    own[3] = interleaved<1, 2>(high[0], high[1]);
  }
  LOWBIT_UNROLL for (int round = 2; round < __builtin_ctz(kLanes); ++round) {
    Ints next[kLanes];
    LOWBIT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      const int first = i / 4 * 8 + i % 4;
      next[i] = every_other<0, 4>(square[first], square[first + 4]);
      next[i + kLanes / 2] = every_other<1, 4>(square[first], square[first + 4]);
    }
    LOWBIT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits. For magnitudes below 2^22.
inline Ints round_to_ints(Floats a) {
  constexpr float kShifter = 0x1.8p23f;
  return Ints(Words(a + kShifter) - Words(splat(kShifter)));
}

// For x <= 0. Gives exactly 1 at 0, and exactly 0 from where the result would be subnormal.
inline Floats exp(Floats x) {
  constexpr float kLowest = -87.0f, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats bounded = max(splat(kLowest), x);
  const Ints power = round_to_ints(bounded * kLog2E);
  Floats rest = fma(to_floats(power), splat(-kLn2High), bounded);
  rest = fma(to_floats(power), splat(-kLn2Low), rest);
  Floats series = splat(1.0f / 720);
  LOWBIT_UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, rest, splat(term));
  }
  return x < kLowest ? Floats{} : series * Floats(Words(power + 127) << 23);
}

inline Floats tanh(Floats x) {
  const Floats decay = exp(-2.0f * max(x, -x));
  const Floats magnitude = (1.0f - decay) / (1.0f + decay);
  return x < 0.0f ? -magnitude : magnitude;
}

template <DType Type>
inline Floats load_floats(const void* from) {
  if constexpr (Type == DType::kF32) return load<Floats>(from);
  if constexpr (Type == DType::kF16) return from_f16(load<Halves>(from));
  return Floats(Words(load_u16(from)) << 16);
}

template <DType Type>
inline void store_floats(void* to, Floats a) {
  if constexpr (Type == DType::kF32) {
    store(to, a);
  } else if constexpr (Type == DType::kF16) {
    store_f16(to, a);
  } else {
    const Words ties_to_even = 0x7FFF + (Words(a) >> 16 & 1);
    store_u16(to, a == a ? Ints((Words(a) + ties_to_even) >> 16) : splat(0x7FC0));
  }
}

inline void to_float(const void* from, DType dtype, int64_t count, float* to) {
  with_dtype(dtype, [&](auto type) {
    const char* bytes = static_cast<const char*>(from);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      store(to + i, load_floats<type>(bytes + i * size_of(type)));
      asm("");  // Or GCC copies fp32 with a string instruction, which is slow to start.
    }
    if (i == count) return;
    char tail[sizeof(Floats)] = {};
    std::memcpy(tail, bytes + i * size_of(type), (count - i) * size_of(type));
    const Floats values = load_floats<type>(tail);
    std::memcpy(to + i, &values, (count - i) * sizeof(float));
  });
}

inline void from_float(const float* from, int64_t count, DType dtype, void* to) {
  with_dtype(dtype, [&](auto type) {
    char* bytes = static_cast<char*>(to);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      store_floats<type>(bytes + i * size_of(type), load<Floats>(from + i));
    }
    if (i == count) return;
    Floats values{};
    std::memcpy(&values, from + i, (count - i) * sizeof(float));
    char tail[sizeof(Floats)];
    store_floats<type>(tail, values);
    std::memcpy(bytes + i * size_of(type), tail, (count - i) * size_of(type));
  });
}

// sums[r][v] += left[r * left_stride + k] * right(k, v), for k from 0 to depth in that order.
template <int Rows, int Vectors, class Right>
LOWBIT_INLINE void accumulate(Floats (&sums)[Rows][Vectors], const float* left, int left_stride,
                              int depth, const Right& right) {
  _Pragma("GCC unroll 4") for (int k = 0; k < depth; ++k) {
    Floats row[Vectors];
    LOWBIT_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = right(k, v);
    LOWBIT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat(left[r * left_stride + k]);
      LOWBIT_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(row[v], factor, sums[r][v]);
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
