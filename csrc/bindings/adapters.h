// The checks on a stack of adapters' factors.
#pragma once

#include "bindings/tensors.h"
#include "cpu/adapters.h"

namespace lowbit {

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
