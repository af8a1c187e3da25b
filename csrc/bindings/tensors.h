// Checked conversions from torch's tensors to the kernels' plain arguments.
#pragma once

#include <sys/mman.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <sstream>
#include <stdexcept>
#include <vector>

#include "cpu/common.h"

namespace lowbit {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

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

inline Tensor new_tensor(std::initializer_list<int64_t> shape, ScalarType type) {
  Tensor tensor = torch::stable::empty(shape, type, std::nullopt,
                                       torch::stable::Device(torch::headeronly::DeviceType::CPU));
  // A large tensor is fresh memory, and faulting it in by small pages costs a tenth of a product.
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t start = reinterpret_cast<intptr_t>(tensor.data_ptr());
  const int64_t first = round_up(start, kHugePage);
  const int64_t pages =
      (start + tensor.numel() * int64_t(tensor.element_size()) - first) / kHugePage;
  if (pages > 0) madvise(reinterpret_cast<void*>(first), pages * kHugePage, MADV_HUGEPAGE);
  return tensor;
}

// This thread's scratch memory, valid until its next call. Reuse saves a page fault a page.
inline void* scratch(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  const size_t count = ceil_div(bytes, sizeof(Line));
  if (lines.size() < count) lines = std::vector<Line>(count);
  return lines.data();
}

}  // namespace lowbit
