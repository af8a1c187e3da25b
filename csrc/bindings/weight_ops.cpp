// torch.ops.lowbit: pack, dequantize, embedding, linear and linear_grad_input.
#include "bindings/memory.h"
#include "bindings/packed.h"
#include "cpu/dequantize.h"
#include "cpu/linear.h"
#include "cpu/pack.h"

namespace lowbit {
namespace {

// Checks that every code lies within `bytes`.
std::vector<CodeField> as_code_fields(const Layout& layout, int64_t bytes,
                                      const int64_t* row_places, const Tensor& column_places,
                                      const std::vector<int64_t>& widths) {
  const auto last_of = [&](const int64_t* places, int64_t count) {
    const auto [first, last] = std::minmax_element(places, places + count);
    require(*first >= 0 && *last < 8 * bytes, "a place is outside the codes");
    return *last;
  };
  require(column_places.dim() == 2 && column_places.numel() > 0 &&
              column_places.size(0) == int64_t(widths.size()),
          "column_places must have a row for each width");
  const auto* places =
      as_array<int64_t>(column_places, "column_places", ScalarType::Long, column_places.numel());
  const int64_t last_row = last_of(row_places, layout.rows), columns = column_places.size(1);
  const int float_width =
      layout.code == Code::kFloatTable || layout.is_integer() ? 0 : layout.code_bits();
  int64_t total = 0;
  std::vector<CodeField> fields;
  for (const int64_t width : widths) {
    require(float_width ? !total && width == float_width : 0 < width && width <= 8 - total,
            "widths do not fit the layout's codes");
    require(last_row + last_of(places, columns) + width <= 8 * bytes,
            "a place is outside the codes");
    fields.push_back({places, int(width)});
    total += width;
    places += columns;
  }
  return fields;
}

void pack_op(Tensor panels, LayoutFields fields, Tensor codes, Tensor code_columns,
             Tensor row_scales, OptionalTensor scales, OptionalTensor zeros,
             OptionalTensor minimums, OptionalTensor outer, OptionalTensor indices,
             Tensor row_places, Tensor column_places, std::vector<int64_t> widths, int64_t flip) {
  const Layout layout = as_layout(fields);
  const auto* rows = as_array<int64_t>(row_places, "row_places", ScalarType::Long, layout.rows);
  require(scales.has_value() == (layout.scale_type != ScaleType::kNone) &&
              zeros.has_value() == layout.has_zeros &&
              minimums.has_value() == (bytes_of(layout.minimum_type) > 0) &&
              outer.has_value() == (layout.outer_levels() > 0) &&
              indices.has_value() == (layout.codebook.entries != nullptr),
          "each optional tensor must be given just where the layout has them");
  require(0 <= flip && flip < 256, "flip must fit a byte");
  const int64_t cells = layout.rows * layout.groups();
  const UnpackedWeight weight{
      as_array<uint8_t>(codes, "codes", ScalarType::Byte, codes.numel()),
      rows,
      as_code_fields(layout, codes.numel(), rows, column_places, widths),
      uint8_t(flip),
      as_array<int32_t>(code_columns, "code_columns", ScalarType::Int, layout.columns),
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
  const int64_t available = column_places.size(1);
  for (int64_t i = 0; i < layout.columns; ++i) {
    require(weight.code_columns[i] < available, "code_columns[", i, "] is past the last column");
  }
  const int64_t bytes = layout.panels() * layout.panel_bytes();
  pack(weight, layout, as_array<uint8_t>(panels, "panels", ScalarType::Byte, bytes));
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
      "pack(Tensor(a!) panels, int[] layout, Tensor codes, Tensor code_columns, "
      "Tensor row_scales, Tensor? scales, Tensor? zeros, "
      "Tensor? minimums, Tensor? outer, Tensor? indices, Tensor row_places, "
      "Tensor column_places, int[] widths, int flip) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("pack", TORCH_BOX(&pack_op));
  m.impl("dequantize", TORCH_BOX(&dequantize_op));
  m.impl("embedding", TORCH_BOX(&embedding_op));
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("linear_grad_input", TORCH_BOX(&linear_grad_input_op));
}

}  // namespace lowbit
