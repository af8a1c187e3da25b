// torch.ops.lowbit.adapter_product: each token times a factor of its own adapter, in fp32.
#include "bindings/adapters.h"
#include "bindings/memory.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

Tensor adapter_product_op(Tensor x, Tensor stacked, Tensor slots) {
  const AdapterFactor factor = as_factor(stacked);
  const Rows inputs = as_rows(x, "x", factor.columns);
  const int64_t tokens = x.size(0);
  const int64_t* slot = as_array<int64_t>(slots, "slots", ScalarType::Long, tokens);
  for (int64_t i = 0; i < tokens; ++i) {
    require(slot[i] < factor.slots, "slot ", slot[i], " is outside a stack of ", factor.slots);
  }
  Tensor out = new_tensor({tokens, factor.rows}, ScalarType::Float);
  float* results = static_cast<float*>(out.data_ptr());
  parallel_for(tokens, [&](int64_t token) {
    float* values = static_cast<float*>(scratch(factor.columns * sizeof(float)));
    kernels().to_float(inputs.at(token), inputs.dtype, factor.columns, values);
    factor.multiply(slot[token], values, results + token * factor.rows);
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def("adapter_product(Tensor x, Tensor stacked, Tensor slots) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("adapter_product", TORCH_BOX(&adapter_product_op));
}

}  // namespace lowbit
