// out = x @ weight.T + bias, threaded.
#pragma once

#include "cpu/kernel_table.h"

namespace lowbit {

// A product of prepared activations, as independent tasks for so many threads.
class ProductTasks {
 public:
  ProductTasks(const PackedWeight& weight, const Activations& activations, const Rows& bias,
               const Rows& out, int threads);

  int64_t count() const { return row_blocks_ * ceil_div(activations_.tokens, kBlockTokens); }
  void run(int64_t task) const;

 private:
  const PackedWeight* weight_;
  Activations activations_;
  Rows bias_, out_;
  int panels_;
  int64_t row_blocks_;
};

void multiply(const PackedWeight& weight, const Activations& activations, const Rows& bias,
              const Rows& out);

// `activations` is scratch of Activations::bytes(), and gives the number of tokens.
void linear(const PackedWeight& weight, const Rows& x, const Rows& bias,
            const Activations& activations, const Rows& out);

// out = x @ weight, summed in fp32. It never rounds `x`.
void linear_transposed(const PackedWeight& weight, const Rows& x, int64_t tokens, const Rows& out);

// Within a task, for up to kBlockTokens: x @ weight.T, or x @ weight if `transposed`.
void project(const PackedWeight& weight, bool transposed, bool quantize_activations, const Rows& x,
             int tokens, const Rows& out);

}  // namespace lowbit
