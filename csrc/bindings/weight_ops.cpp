// torch.ops.lowbit: pack, dequantize, embedding, linear and linear_grad_input.
#include "bindings/memory.h"
#include "bindings/packed.h"
#include "cpu/dequantize.h"
#include "cpu/linear.h"
#include "cpu/pack.h"

namespace lowbit {
namespace {

void pack_op(Tensor packed, LayoutFields fields, Tensor codes, Tensor code_columns,
             OptionalTensor input_columns, OptionalTensor table, Tensor row_scales,
             OptionalTensor scales, OptionalTensor zeros, OptionalTensor minimums,
             OptionalTensor outer, OptionalTensor indices) {
  const Layout layout = as_layout(fields);
  const int64_t code_bytes = ceil_div(layout.code_bits(), 8);
  require(codes.dim() == 2 && codes.size(0) == layout.rows &&
              int64_t(codes.element_size()) == code_bytes,
          "codes must have ", layout.rows, " rows of ", code_bytes, "-byte elements");
  require(input_columns.has_value() == layout.has_column_map &&
              table.has_value() == (layout.table_bytes() > 0) &&
              scales.has_value() == (layout.scale_type != ScaleType::kNone) &&
              zeros.has_value() == layout.has_zeros &&
              minimums.has_value() == (bytes_of(layout.minimum_type) > 0) &&
              outer.has_value() == (layout.outer_levels() > 0) &&
              indices.has_value() == (layout.codebook.entries != nullptr),
          "each optional tensor must be given just where the layout has them");
  const int64_t cells = layout.rows * layout.groups();
  const UnpackedWeight weight{
      static_cast<const uint8_t*>(codes.data_ptr()),
      codes.stride(0) * code_bytes,
      codes.stride(1) * code_bytes,
      as_array<int32_t>(code_columns, "code_columns", ScalarType::Int, layout.columns),
      as_array<int32_t>(input_columns, "input_columns", ScalarType::Int, layout.columns),
      as_array<uint8_t>(table, "table", ScalarType::Byte, layout.table_bytes()),
      as_array<float>(row_scales, "row_scales", ScalarType::Float, layout.rows),
      as_array<uint8_t>(scales, "scales", ScalarType::Byte, cells * bytes_of(layout.scale_type)),
      as_array<uint8_t>(zeros, "zeros", ScalarType::Byte, cells),
      as_array<uint8_t>(minimums, "minimums", ScalarType::Byte,
                        cells * bytes_of(layout.minimum_type)),
      as_array<uint16_t>(
          outer, "outer", ScalarType::Half,
          layout.outer_levels() * layout.rows * ceil_div(layout.columns, kSlabColumns)),
      as_array<int16_t>(indices, "indices", ScalarType::Short,
                        layout.rows * layout.columns / 8 * layout.codebook.parts())};
  const int64_t available = codes.size(1);
  for (int64_t i = 0; i < layout.columns; ++i) {
    require(weight.code_columns[i] < available, "code_columns[", i, "] is past the last column");
  }
  pack(weight, layout, packed_bytes(packed, layout));
}

Tensor dequantize_op(Tensor packed, LayoutFields fields, ScalarType dtype) {
  const PackedWeight weight = as_weight(packed, fields);
  Tensor out = new_tensor({weight.layout.rows, weight.layout.inputs}, dtype);
  dequantize(weight, as_rows(out, "dtype", weight.layout.inputs));
  return out;
}

Tensor embedding_op(Tensor ids, Tensor packed, LayoutFields fields, ScalarType dtype) {
  const PackedWeight weight = as_weight(packed, fields);
  const int64_t count = ids.numel();
  const int64_t* rows = as_array<int64_t>(ids, "ids", ScalarType::Long, count);
  for (int64_t i = 0; i < count; ++i) {
    require(0 <= rows[i] && rows[i] < weight.layout.rows, "id ", rows[i],
            " is outside an embedding of ", weight.layout.rows, " rows");
  }
  Tensor out = new_tensor({count, weight.layout.inputs}, dtype);
  embedding(weight, rows, count, as_rows(out, "dtype", weight.layout.inputs));
  return out;
}

Tensor linear_op(Tensor x, Tensor packed, LayoutFields fields, OptionalTensor bias,
                 bool quantize_activations) {
  const PackedWeight weight = as_weight(packed, fields);
  const Layout& layout = weight.layout;
  const Rows inputs = as_rows(x, "x", layout.inputs);
  const int64_t tokens = x.size(0);
  const bool int8 = quantize_activations && layout.is_integer();
  Tensor out = new_tensor({tokens, layout.rows}, x.scalar_type());
  linear(weight, inputs, as_bias(bias, layout),
         {scratch(Activations::bytes(layout, tokens, int8)), tokens, int8},
         {out.data_ptr(), inputs.dtype, layout.rows});
  return out;
}

Tensor linear_grad_input_op(Tensor grad, Tensor packed, LayoutFields fields) {
  const PackedWeight weight = as_weight(packed, fields);
  // Autograd hands over transposed and expanded tensors.
  if (grad.dim() == 2 && grad.stride(1) != 1) grad = torch::stable::contiguous(grad);
  const Rows rows = as_rows(grad, "grad", weight.layout.rows);
  Tensor out = new_tensor({grad.size(0), weight.layout.inputs}, grad.scalar_type());
  linear_transposed(weight, rows, grad.size(0), {out.data_ptr(), rows.dtype, weight.layout.inputs});
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def(
      "pack(Tensor(a!) packed, int[] layout, Tensor codes, Tensor code_columns, "
      "Tensor? input_columns, Tensor? table, Tensor row_scales, Tensor? scales, Tensor? zeros, "
      "Tensor? minimums, Tensor? outer, Tensor? indices) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("pack", TORCH_BOX(&pack_op));
  m.impl("dequantize", TORCH_BOX(&dequantize_op));
  m.impl("embedding", TORCH_BOX(&embedding_op));
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("linear_grad_input", TORCH_BOX(&linear_grad_input_op));
}

}  // namespace lowbit
