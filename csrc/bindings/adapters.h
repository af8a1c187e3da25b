// One factor of every loaded adapter, as vLLM stacks them: [slots, 1, rows, columns].
#pragma once

#include <algorithm>

#include "bindings/tensors.h"
#include "cpu/kernel_table.h"

namespace lowbit {

struct AdapterFactor {
  Rows matrices;
  int64_t slots, rows, columns;

  // A negative slot is no adapter. The caller has checked the others.
  void multiply(int64_t slot, const float* x, float* out) const {
    if (slot < 0) return void(std::fill_n(out, rows, 0.0f));
    kernels().multiply_plain({matrices.at(slot * rows), matrices.dtype, columns}, rows, x, out);
  }
};

inline AdapterFactor as_factor(const Tensor& stacked) {
  require(stacked.dim() == 4 && stacked.size(1) == 1 && stacked.is_contiguous(),
          "stacked must be contiguous, as [slots, 1, rows, columns]");
  const int64_t columns = stacked.size(3);
  return {{stacked.data_ptr(), float_dtype(stacked, "stacked"), columns},
          stacked.size(0),
          stacked.size(2),
          columns};
}

}  // namespace lowbit
