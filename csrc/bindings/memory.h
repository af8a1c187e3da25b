// Memory for the CPU operators.
#pragma once

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include "bindings/tensors.h"
#include "cpu/scratch.h"

namespace lowbit {

inline Tensor new_tensor(std::initializer_list<int64_t> shape, ScalarType type) {
  require(std::max(shape) <= kMaxSize, "the result would be too large");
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

}  // namespace lowbit
