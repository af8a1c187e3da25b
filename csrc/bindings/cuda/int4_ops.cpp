// torch.ops.lowbit: the CUDA kernels for int4. Each writes to a tensor that the caller allocates.
#include <algorithm>

#include "bindings/cuda/arguments.h"
#include "bindings/nibbles.h"
#include "cuda/int4.h"

namespace lowbit::cuda {
namespace {

using Fields = std::vector<int64_t>;

struct CheckedWeight : Int4Weight {
  int64_t bytes;  // Up to the end of its last section.
};

// `fields` are those of Int4Fields in kernels/gpu/int4.py.
CheckedWeight as_weight(const Tensor& data, const Fields& fields) {
  require(fields.size() == 12, "an int4 weight has 12 fields, not ", fields.size());
  auto next = fields.begin();
  const auto field = [&](const char* name, int64_t low, int64_t high, int64_t multiple = 1) {
    require(low <= *next && *next <= high && (*next == kAbsent || *next % multiple == 0), name,
            " is ", *next, ", not a multiple of ", multiple, " from ", low, " to ", high);
    return *next++;
  };
  CheckedWeight weight{};
  weight.data = as_aligned<uint8_t>(data, "data", ScalarType::Byte, data.numel());
  weight.rows = field("rows", 1, kMaxSize);
  weight.padded_rows = round_up(weight.rows, kPanelRows);
  weight.columns = field("columns", 1, kMaxSize, kStageColumns);
  weight.step = field("step", 32, kStageColumns, 32);
  require(kStageColumns % weight.step == 0, "step must divide ", kStageColumns);
  weight.zero = field("zero", 0, 128);
  weight.scale_type = DType(field("scale_type", 0, int(DType::kBF16)));
  weight.minimum_type = DType(field("minimum_type", 0, int(DType::kBF16)));
  const auto section = [&](const char* name, int64_t lowest, int64_t bytes) {
    const int64_t offset = field(name, lowest, std::max(data.numel() - bytes, kAbsent), kAlignment);
    if (offset != kAbsent) weight.bytes = std::max(weight.bytes, offset + bytes);
    return offset;
  };
  const int64_t elements = int64_t(weight.padded_rows) * weight.columns;
  const int64_t cells = elements / weight.step;
  const int64_t outer_bytes = elements / kStageColumns * 2;
  weight.outer_scales = section("the offset of outer scales", kAbsent, outer_bytes);
  weight.outer_minimums = section("the offset of outer minimums", kAbsent, outer_bytes);
  weight.codes = section("the offset of codes", 0, elements / 2);
  weight.scales = section("the offset of scales", 0, cells * weight.scale_bytes());
  weight.zeros = section("the offset of zeros", kAbsent, cells);
  weight.minimums = section("the offset of minimums", kAbsent, cells * weight.minimum_bytes());
  return weight;
}

void repack_op(Tensor words, Tensor codes, Tensor sources) {
  const OnDevice device(words);
  require_on(device, words, codes, sources);
  const int rows = size_at(codes, 0, 2, "codes"), columns = size_at(sources, 0, 1, "sources");
  const int padded_rows = round_up(rows, kPanelRows);
  require(codes.scalar_type() == ScalarType::Byte, "codes must be uint8");
  require(columns % kStageColumns == 0, "sources must have a multiple of ", kStageColumns,
          " elements");
  const int64_t count = int64_t(padded_rows) * columns / kWordColumns;
  repack({static_cast<const uint8_t*>(codes.data_ptr()), codes.stride(0), codes.stride(1), rows,
          size_at(codes, 1, 2, "codes"),
          as_array<int32_t>(sources, "sources", ScalarType::Int, columns), padded_rows, columns,
          as_array<uint32_t>(words, "words", ScalarType::Int, count)},
         device.stream);
}

void dequantize_packed_op(Tensor out, Tensor data, Fields fields, int64_t first_row) {
  const OnDevice device(out);
  require_on(device, out, data);
  const Int4Weight weight = as_weight(data, fields);
  const int rows = size_at(out, 0, 2, "out");
  require(first_row >= 0 && first_row % kPanelRows == 0 && first_row <= weight.rows - rows,
          "out must have rows of the weight, from a multiple of ", kPanelRows);
  dequantize(weight, first_row, rows, as_output(out, rows, weight.columns), device.stream);
}

void dequantize_plain_op(Tensor out, Tensor qweight, Tensor scales, OptionalTensor zeros,
                         bool is_signed) {
  const OnDevice device(out);
  require_on(device, out, qweight, scales, zeros);
  const Nibbles weight = as_nibbles(qweight, scales, zeros, is_signed);
  dequantize(weight, as_output(out, weight.experts * weight.rows, weight.columns), device.stream);
}

Int4Product as_product(const Tensor& out, const OptionalTensor& partials, const Tensor& x,
                       const Int4Weight& weight, int64_t tile_tokens) {
  require(tile_tokens == 8 || tile_tokens == 16 || tile_tokens == 32 || tile_tokens == 64,
          "a tile has 8, 16, 32 or 64 tokens, not ", tile_tokens);
  Int4Product product{};
  product.weight = weight;
  product.x = as_activations(x, weight.columns);
  product.inputs = x.size(1);
  product.tokens = size_at(out, 0, 2, "out");
  product.out = as_output(out, product.tokens, weight.rows);
  product.tile_tokens = tile_tokens;
  product.splits = partials ? size_at(*partials, 0, 3, "partials") : 1;
  require(1 <= product.splits && product.splits <= 64, "there must be 1 to 64 splits");
  if (partials) {
    const int64_t count = int64_t(product.splits) * product.tokens * weight.padded_rows;
    product.partials = as_aligned<float>(*partials, "partials", ScalarType::Float, count);
  }
  return product;
}

void product_op(Tensor out, OptionalTensor partials, Tensor x, Tensor data, Fields fields,
                int64_t tile_tokens, OptionalTensor bias) {
  const OnDevice device(out);
  require_on(device, out, partials, x, data, bias);
  Int4Product product = as_product(out, partials, x, as_weight(data, fields), tile_tokens);
  require(x.size(0) == product.tokens, "x and out must have the same number of rows");
  product.tiles = ceil_div(product.tokens, tile_tokens);
  if (bias) {
    product.bias = {as_array<void>(*bias, "bias", bias->scalar_type(), product.weight.rows),
                    float_dtype(*bias, "bias")};
  }
  multiply(product, device.stream);
}

void grouped_product_op(Tensor out, OptionalTensor partials, Tensor x, Tensor data, Fields fields,
                        Tensor slots, Tensor experts, Tensor table, int64_t layout) {
  const OnDevice device(out);
  require_on(device, out, partials, x, data, slots, experts, table);
  const CheckedWeight weight = as_weight(data, fields);
  Int4Product product = as_product(out, partials, x, weight, size_at(slots, 1, 2, "slots"));
  const int inputs = size_at(x, 0, 2, "x"), expert_count = size_at(table, 0, 2, "table");
  require(inputs > 0 && product.tokens >= inputs && product.tokens % inputs == 0,
          "out must have a whole number of rows for each of x");
  product.tiles = size_at(slots, 0, 2, "slots");
  product.routes = {as_array<int32_t>(slots, "slots", ScalarType::Int, slots.numel()),
                    as_array<int32_t>(experts, "experts", ScalarType::Int, product.tiles),
                    as_array<int64_t>(table, "table", ScalarType::Long, 2 * expert_count),
                    expert_count,
                    data.numel() - weight.bytes,
                    int(layout),
                    product.tokens / inputs};
  multiply(product, device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def("cuda_repack_int4(Tensor(a!) words, Tensor codes, Tensor sources) -> ()");
  m.def("cuda_dequantize_packed(Tensor(a!) out, Tensor data, int[] fields, int first_row) -> ()");
  m.def(
      "cuda_dequantize_plain(Tensor(a!) out, Tensor qweight, Tensor scales, Tensor? zeros, "
      "bool signed) -> ()");
  m.def(
      "cuda_w4a16(Tensor(a!) out, Tensor(b!)? partials, Tensor x, Tensor data, int[] fields, "
      "int tile_tokens, Tensor? bias) -> ()");
  m.def(
      "cuda_w4a16_grouped(Tensor(a!) out, Tensor(b!)? partials, Tensor x, Tensor data, "
      "int[] fields, Tensor slots, Tensor experts, Tensor table, int layout) -> ()");
}

LOWBIT_IMPLEMENTATIONS(LOWBIT_DISPATCH_KEY, m) {
  m.impl("cuda_repack_int4", TORCH_BOX(&repack_op));
  m.impl("cuda_dequantize_packed", TORCH_BOX(&dequantize_packed_op));
  m.impl("cuda_dequantize_plain", TORCH_BOX(&dequantize_plain_op));
  m.impl("cuda_w4a16", TORCH_BOX(&product_op));
  m.impl("cuda_w4a16_grouped", TORCH_BOX(&grouped_product_op));
}

}  // namespace lowbit::cuda
