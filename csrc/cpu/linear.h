// out = x @ weight.T + bias, threaded.
#pragma once

#include "cpu/kernel_table.h"

namespace lowbit {

// A product of prepared activations, as independent tasks.
int64_t product_tasks(const Layout& layout, int64_t tokens);
void run_product_task(const PackedWeight& weight, const Activations& activations, const Rows& bias,
                      const Rows& out, int64_t task);

void multiply(const PackedWeight& weight, const Activations& activations, const Rows& bias,
              const Rows& out);

// `activations` is scratch of Activations::bytes(), and gives the number of tokens.
void linear(const PackedWeight& weight, const Rows& x, const Rows& bias,
            const Activations& activations, const Rows& out);

}  // namespace lowbit
