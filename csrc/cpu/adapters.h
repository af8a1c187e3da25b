// One factor of every loaded adapter, as vLLM stacks them: [slots, 1, rows, columns].
#pragma once

#include <algorithm>

#include "cpu/kernel_table.h"

namespace lowbit {

struct AdapterFactor {
  Rows matrices;
  int64_t slots, rows, columns;

  // A negative slot is no adapter. The caller has checked the others.
  void multiply(int64_t slot, const float* x, float* out) const {
    if (slot < 0) return void(std::fill_n(out, rows, 0.0f));
    kernels().multiply_plain(from_row(slot, 0), rows, x, out);
  }

  Rows from_row(int64_t slot, int64_t row) const {
    return {matrices.at(slot * rows + row), matrices.dtype, columns};
  }
};

}  // namespace lowbit
