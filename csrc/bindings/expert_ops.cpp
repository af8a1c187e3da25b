// torch.ops.lowbit: moe, shared_moe and dequant_int4.
#include "bindings/experts.h"
#include "bindings/nibbles.h"
#include "cpu/dequantize.h"

namespace lowbit {
namespace {

Tensor mix(const ExpertLayer& layer, const Tensor& x, const Tensor& topk_weights,
           const Tensor& topk_ids) {
  require(x.dim() == 2, "x must be a matrix");
  const int64_t tokens = x.size(0), hidden = x.size(1);
  require(topk_ids.dim() == 2 && topk_ids.size(0) == tokens,
          "topk_ids must have a row for each token");
  const int64_t count = topk_ids.numel(), chosen = topk_ids.size(1);
  const int64_t* ids = as_array<int64_t>(topk_ids, "topk_ids", ScalarType::Long, count);
  const float* weights = as_array<float>(topk_weights, "topk_weights", ScalarType::Float, count);
  Tensor out = new_tensor({tokens, hidden}, x.scalar_type());
  layer.run(as_rows(x, "x", hidden), as_rows(out, "out", hidden), tokens, hidden, chosen,
            [&](int64_t token, int64_t i) {
              return std::pair(ids[token * chosen + i], weights[token * chosen + i]);
            });
  return out;
}

Tensor moe_op(Tensor x, Tensor topk_weights, Tensor topk_ids, OptionalTensor gate_data,
              OptionalTensor gate_table, LayoutFields gate_layouts, Tensor up_data, Tensor up_table,
              LayoutFields up_layouts, Tensor down_data, Tensor down_table,
              LayoutFields down_layouts, std::string nonlinearity, bool quantize_activations,
              OptionalTensor biases) {
  require(up_table.dim() == 2, "the experts' tables must be matrices");
  const ExpertLayer layer({gate_data, gate_table, gate_layouts}, {up_data, up_table, up_layouts},
                          {down_data, down_table, down_layouts}, nonlinearity, quantize_activations,
                          biases);
  return mix(layer, x, topk_weights, topk_ids);
}

Tensor shared_moe_op(Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor gate_data,
                     Tensor gate_table, LayoutFields gate_layouts, Tensor up_data, Tensor up_table,
                     LayoutFields up_layouts, Tensor down_data, Tensor down_table,
                     LayoutFields down_layouts, std::string nonlinearity, bool quantize_activations,
                     Tensor shared_gate, LayoutFields shared_gate_layout, Tensor shared_up,
                     LayoutFields shared_up_layout, Tensor shared_down,
                     LayoutFields shared_down_layout, double shared_weight) {
  require(up_table.dim() == 2, "the experts' tables must be matrices");
  ExpertLayer layer({gate_data, gate_table, gate_layouts}, {up_data, up_table, up_layouts},
                    {down_data, down_table, down_layouts}, nonlinearity, quantize_activations, {});
  layer.share({as_weight(shared_gate, shared_gate_layout), as_weight(shared_up, shared_up_layout),
               as_weight(shared_down, shared_down_layout), float(shared_weight)});
  return mix(layer, x, topk_weights, topk_ids);
}

Tensor dequant_int4_op(Tensor qweight, Tensor scales, OptionalTensor zeros, bool is_signed) {
  const Nibbles weight = as_nibbles(qweight, scales, zeros, is_signed);
  Tensor out = new_tensor({weight.experts, weight.rows, weight.columns}, scales.scalar_type());
  dequantize_nibbles(weight, {out.data_ptr(), weight.scales.dtype, weight.columns});
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def(
      "shared_moe(Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor gate_data, "
      "Tensor gate_table, int[] gate_layouts, Tensor up_data, Tensor up_table, int[] up_layouts, "
      "Tensor down_data, Tensor down_table, int[] down_layouts, str nonlinearity, "
      "bool quantize_activations, Tensor shared_gate, int[] shared_gate_layout, Tensor shared_up, "
      "int[] shared_up_layout, Tensor shared_down, int[] shared_down_layout, float shared_weight) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("moe", TORCH_BOX(&moe_op));
  m.impl("shared_moe", TORCH_BOX(&shared_moe_op));
  m.impl("dequant_int4", TORCH_BOX(&dequant_int4_op));
}

}  // namespace lowbit
