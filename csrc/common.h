// Element types and integer helpers that every kernel shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace lowbit {

enum class DType { kF32, kF16, kBF16 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Reads a value from memory of any alignment and type.
template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
inline void store(void* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
}

// Rows of floating-point values, each contiguous. The stride counts elements.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t stride = 0;

  void* at(int64_t row, int64_t column = 0) const {
    return static_cast<char*>(data) + (row * stride + column) * size_of(dtype);
  }
};

}  // namespace lowbit
