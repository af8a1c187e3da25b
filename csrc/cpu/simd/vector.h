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

template <int First, int... Lane>
LOWBIT_INLINE Ints every_other(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + 2 * Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{(First + 2 * Lane)...});
#endif
}

// Lane i of the result combines all the lanes of vectors[i].
template <int Count = kLanes, class Combine>
LOWBIT_INLINE Ints fold_lanes(const Ints* vectors, const Combine& combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    const Ints a = fold_lanes<Count / 2>(vectors, combine);
    const Ints b = fold_lanes<Count / 2>(vectors + Count / 2, combine);
    return combine(every_other<0>(a, b, lanes), every_other<1>(a, b, lanes));
  }
}

LOWBIT_INLINE void transpose(Ints (&square)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  LOWBIT_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Ints next[kLanes];
    LOWBIT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = every_other<0>(square[2 * i], square[2 * i + 1], lanes);
      next[i + kLanes / 2] = every_other<1>(square[2 * i], square[2 * i + 1], lanes);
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
