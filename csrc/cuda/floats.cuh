// Reading and writing floats whose type is known only at run time.
#pragma once

#include "cuda/ptx.cuh"

namespace lowbit::cuda {

// Aligned to its size, so that it moves in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];

  LOWBIT_DEVICE T& operator[](int i) { return values[i]; }
  LOWBIT_DEVICE const T& operator[](int i) const { return values[i]; }
};

template <class T, int kCount>
LOWBIT_DEVICE Vector<T, kCount> load_vector(const void* from) {
  return *static_cast<const Vector<T, kCount>*>(from);
}

template <class T, int kCount>
LOWBIT_DEVICE void store_vector(void* to, const Vector<T, kCount>& vector) {
  *static_cast<Vector<T, kCount>*>(to) = vector;
}

LOWBIT_DEVICE float widen(uint16_t bits, DType type) {
  return type == DType::kF16 ? f16_as_float(bits) : __uint_as_float(uint32_t(bits) << 16);
}

LOWBIT_DEVICE uint32_t narrow_pair(float low, float high, DType type) {
  return type == DType::kF16 ? round_pair<DType::kF16>(low, high)
                             : round_pair<DType::kBF16>(low, high);
}

// `index` counts elements, and is a multiple of kCount.
template <int kCount>
LOWBIT_DEVICE Vector<float, kCount> load_floats(const void* array, int64_t index, DType type) {
  if (type == DType::kF32) {
    return load_vector<float, kCount>(static_cast<const float*>(array) + index);
  }
  const auto bits = load_vector<uint16_t, kCount>(static_cast<const uint16_t*>(array) + index);
  Vector<float, kCount> floats;
  LOWBIT_UNROLL for (int i = 0; i < kCount; ++i) floats[i] = widen(bits[i], type);
  return floats;
}

// Four scales or minimums: floats, or if there is an outer level, int8 times that level's fp16.
LOWBIT_DEVICE Vector<float, 4> load_factors(const void* grid, int64_t cell, DType type,
                                            const void* outer, int64_t outer_cell) {
  if (!outer) return load_floats<4>(grid, cell, type);
  const auto inner = load_vector<int8_t, 4>(static_cast<const int8_t*>(grid) + cell);
  auto factors = load_floats<4>(outer, outer_cell, DType::kF16);
  LOWBIT_UNROLL for (int i = 0; i < 4; ++i) factors[i] *= float(inner[i]);
  return factors;
}

template <int kCount>
LOWBIT_DEVICE void store_floats(void* array, int64_t index, DType type,
                                const Vector<float, kCount>& floats) {
  if (type == DType::kF32) return store_vector(static_cast<float*>(array) + index, floats);
  uint16_t* to = static_cast<uint16_t*>(array) + index;
  if constexpr (kCount == 1) {
    *to = uint16_t(narrow_pair(floats[0], 0, type));
  } else {
    Vector<uint32_t, kCount / 2> pairs;
    LOWBIT_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      pairs[i] = narrow_pair(floats[2 * i], floats[2 * i + 1], type);
    }
    store_vector(to, pairs);
  }
}

}  // namespace lowbit::cuda
