// torch.ops.lowbit.keep_top_.
#include "bindings/tensors.h"
#include "cpu/sampling.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

void keep_top_op(Tensor logits, OptionalTensor top_k, OptionalTensor top_p) {
  require(logits.dim() == 2 && logits.size(1) > 0 && logits.scalar_type() == ScalarType::Float,
          "logits must be a float32 matrix with columns");
  const int64_t rows = logits.size(0), vocabulary = logits.size(1);
  const Rows values = as_rows(logits, "logits", vocabulary);
  const int32_t* k = as_array<int32_t>(top_k, "top_k", ScalarType::Int, rows);
  const float* p = as_array<float>(top_p, "top_p", ScalarType::Float, rows);
  for (int64_t row = 0; k && row < rows; ++row) require(k[row] > 0, "top_k must be positive");
  parallel_for(rows, [&](int64_t row) {
    keep_top(static_cast<float*>(values.at(row)), vocabulary, k ? k[row] : vocabulary,
             p ? p[row] : 1);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def("keep_top_(Tensor(a!) logits, Tensor? top_k, Tensor? top_p) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) { m.impl("keep_top_", TORCH_BOX(&keep_top_op)); }

}  // namespace lowbit
