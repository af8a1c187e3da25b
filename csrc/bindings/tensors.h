// Checked conversions from torch's tensors to the kernels' plain arguments.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "common.h"

namespace lowbit {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Far above any model's, and low enough that no product of two overflows.
constexpr int64_t kMaxSize = 1 << 28;   // Rows, columns and positions.
constexpr int64_t kMaxCount = 1 << 12;  // Heads, taps, cache groups and threads.

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (holds) [[likely]]
    return;
  std::ostringstream text;
  (text << ... << message);
  throw std::runtime_error(text.str());
}

inline DType float_dtype(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float) return DType::kF32;
  if (type == ScalarType::Half) return DType::kF16;
  require(type == ScalarType::BFloat16, name, " must be float32, float16 or bfloat16, not ", type);
  return DType::kBF16;
}

inline void require_unit_stride(const Tensor& tensor, const char* name) {
  const int64_t last = tensor.dim() - 1;
  require(tensor.size(last) <= 1 || tensor.stride(last) == 1 || tensor.numel() == 0, name,
          " must be contiguous in its last dimension");
}

inline Rows as_rows(const Tensor& tensor, const char* name, int64_t columns) {
  require(tensor.dim() == 2 && tensor.size(1) == columns, name, " must be a matrix of ", columns,
          " columns");
  require(std::max(tensor.size(0), columns) <= kMaxSize, name, " is too large");
  require_unit_stride(tensor, name);
  return {tensor.data_ptr(), float_dtype(tensor, name), tensor.stride(0)};
}

template <class T>
T* as_array(const Tensor& tensor, const char* name, ScalarType type, int64_t count) {
  require(tensor.scalar_type() == type, name, " must be ", type, ", not ", tensor.scalar_type());
  require(tensor.numel() == count, name, " must have ", count, " elements, not ", tensor.numel());
  require(tensor.is_contiguous(), name, " must be contiguous");
  return static_cast<T*>(tensor.data_ptr());
}

template <class T>
T* as_array(const OptionalTensor& tensor, const char* name, ScalarType type, int64_t count) {
  return tensor ? as_array<T>(*tensor, name, type, count) : nullptr;
}

}  // namespace lowbit
