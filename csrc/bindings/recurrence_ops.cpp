// torch.ops.lowbit.recur.
#include "bindings/recurrence.h"

namespace lowbit {
namespace {

void recur_op(Tensor out, Tensor inputs, OptionalTensor gates, Tensor query_starts, Tensor lengths,
              Tensor block_table, Tensor states, std::string rule, Tensor weights, int64_t groups,
              int64_t heads, int64_t rows, int64_t columns, OptionalTensor drafts,
              OptionalTensor saved) {
  Recurrence layer = recurrence_settings(states, rule, weights, groups, heads, rows, columns);
  require(gates.has_value() != layer.is_convolution(), "every rule but a convolution has gates");
  layer.inputs = as_float_rows(inputs, "inputs", layer.input_size());
  layer.out = as_float_rows(out, "out", layer.out_size());
  if (gates) layer.gates = as_float_rows(*gates, "gates", layer.counts().gates);
  const int64_t tokens = inputs.size(0);
  require((!gates || gates->size(0) == tokens) && out.size(0) == tokens,
          "gates and out must have a row for each token");
  layer.sequences =
      as_sequences(query_starts, lengths, block_table, tokens, states_as_cache(states));
  run_recurrence(layer, as_drafts(layer, drafts, saved));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def(
      "recur(Tensor(a!) out, Tensor inputs, Tensor? gates, Tensor query_starts, Tensor lengths, "
      "Tensor block_table, Tensor(b!) states, str rule, Tensor weights, int groups, int heads, "
      "int rows, int columns, Tensor? drafts=None, Tensor(c!)? saved=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) { m.impl("recur", TORCH_BOX(&recur_op)); }

}  // namespace lowbit
