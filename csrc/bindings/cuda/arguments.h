// What the CUDA operators ask of their tensors.
#pragma once

#include "bindings/cuda/device.h"

// One more level, so that the key is expanded before it is pasted into names.
#define LOWBIT_IMPLEMENTATIONS(key, library) STABLE_TORCH_LIBRARY_IMPL(lowbit, key, library)

namespace lowbit::cuda {

constexpr int64_t kAlignment = 16;
constexpr int64_t kMaxSize = 1 << 24;  // Rows, columns or tokens: keeps the kernels' ints in range.

template <class... Tensors>
void require_on(const OnDevice& device, const Tensors&... tensors) {
  const auto is_there = [&](const OptionalTensor& tensor) {
    return !tensor || device.holds(*tensor);
  };
  require((is_there(tensors) && ...), "all tensors must be on one GPU");
}

inline void require_aligned(const void* address, const char* name) {
  require(reinterpret_cast<uintptr_t>(address) % kAlignment == 0, name, " must be aligned to ",
          kAlignment, " bytes");
}

inline int size_at(const Tensor& tensor, int dimension, int dimensions, const char* name) {
  require(tensor.dim() == dimensions && tensor.size(dimension) <= kMaxSize, name, " must have ",
          dimensions, " dimensions of at most ", kMaxSize);
  return int(tensor.size(dimension));
}

template <class T>
T* as_aligned(const Tensor& tensor, const char* name, ScalarType type, int64_t count) {
  T* array = as_array<T>(tensor, name, type, count);
  require_aligned(array, name);
  return array;
}

inline Rows as_output(const Tensor& out, int64_t rows, int64_t columns) {
  require(out.dim() == 2 && out.size(1) == columns, "out must have ", columns, " columns");
  return {as_aligned<void>(out, "out", out.scalar_type(), rows * columns), float_dtype(out, "out"),
          columns};
}

// 16-bit rows that can be read 16 bytes at a time.
inline Rows as_activations(const Tensor& x, int64_t most_columns) {
  const int inputs = size_at(x, 1, 2, "x");
  const Rows rows = as_rows(x, "x", inputs);
  require(rows.dtype != DType::kF32, "x must be float16 or bfloat16");
  require(inputs % 8 == 0 && inputs <= most_columns,
          "x must have a multiple of 8 columns, at most ", most_columns);
  require(x.size(0) <= 1 || rows.stride % 8 == 0, "the rows of x must be aligned to 16 bytes");
  require_aligned(rows.data, "x");
  return rows;
}

}  // namespace lowbit::cuda
