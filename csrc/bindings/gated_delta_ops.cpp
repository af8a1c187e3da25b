// torch.ops.lowbit.gated_delta.
#include "bindings/gated_delta.h"

namespace lowbit {
namespace {

void gated_delta_op(Tensor out, Tensor inputs, Tensor gates, Tensor query_starts, Tensor lengths,
                    Tensor block_table, Tensor histories, Tensor memories, Tensor filters,
                    Tensor log_rates, Tensor rate_biases, int64_t key_heads, int64_t key_size,
                    int64_t value_size, OptionalTensor drafts, OptionalTensor saved) {
  GatedDelta layer = delta_settings(histories, memories, filters, log_rates, rate_biases, key_heads,
                                    key_size, value_size);
  layer.inputs = as_rows(inputs, "inputs", layer.channels());
  layer.gates = as_rows(gates, "gates", 2 * layer.value_heads);
  layer.out = as_rows(out, "out", layer.value_heads * value_size);
  const int64_t tokens = inputs.size(0);
  require(gates.size(0) == tokens && out.size(0) == tokens,
          "gates and out must have a row for each token");
  layer.sequences =
      as_sequences(query_starts, lengths, block_table, tokens, states_as_cache(memories));
  run_gated_delta(layer, as_drafts(layer, drafts, saved));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def(
      "gated_delta(Tensor(a!) out, Tensor inputs, Tensor gates, Tensor query_starts, "
      "Tensor lengths, Tensor block_table, Tensor(b!) histories, Tensor(c!) memories, "
      "Tensor filters, Tensor log_rates, Tensor rate_biases, int key_heads, int key_size, "
      "int value_size, Tensor? drafts=None, Tensor(d!)? saved=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) { m.impl("gated_delta", TORCH_BOX(&gated_delta_op)); }

}  // namespace lowbit
