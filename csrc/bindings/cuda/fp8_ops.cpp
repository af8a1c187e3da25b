// torch.ops.lowbit: the SM90 kernels for block FP8. FP8 codes are passed as bytes.
#include "bindings/cuda/arguments.h"
#include "cuda/fp8/block_fp8.h"

namespace lowbit::cuda {
namespace {

struct Quantized {
  uint8_t* codes;
  float* scales;
  int rows, columns;
};

Quantized as_quantized(const Tensor& codes, const Tensor& scales, int block_rows) {
  const int rows = size_at(codes, 0, 2, "codes"), columns = size_at(codes, 1, 2, "codes");
  require(rows > 0 && rows % kFp8TokenMultiple == 0 && columns > 0 && columns % kFp8Block == 0,
          "codes must have a multiple of ", kFp8TokenMultiple, " rows and of ", kFp8Block,
          " columns");
  const int64_t steps = columns / kFp8Block, blocks = ceil_div(rows, block_rows);
  require(scales.dim() == 2 && scales.size(0) == steps, "scales must be [", steps, ", ", blocks,
          "]");
  return {as_aligned<uint8_t>(codes, "codes", ScalarType::Byte, int64_t(rows) * columns),
          as_aligned<float>(scales, "scales", ScalarType::Float, steps * blocks), rows, columns};
}

void quantize_op(Tensor codes, Tensor scales, Tensor x) {
  const OnDevice device(codes);
  require_on(device, codes, scales, x);
  const Quantized out = as_quantized(codes, scales, 1);
  const Rows rows = as_activations(x, out.columns);
  require(x.size(0) <= out.rows, "codes must have a row for each of x");
  quantize({rows, int(x.size(1)), int(x.size(0)), out.rows, out.columns, out.codes, out.scales},
           device.stream);
}

void product_op(Tensor out, Tensor x_codes, Tensor x_scales, Tensor codes, Tensor scales, bool swap,
                int64_t multiprocessors) {
  const OnDevice device(out);
  require_on(device, out, x_codes, x_scales, codes, scales);
  const Quantized x = as_quantized(x_codes, x_scales, 1);
  const Quantized weight = as_quantized(codes, scales, kFp8Block);
  require(x.columns == weight.columns, "x and the weight must have the same columns");
  require(multiprocessors > 0, "multiprocessors must be positive");
  const Rows rows = as_output(out, x.rows, weight.rows);
  require(rows.dtype != DType::kF32, "out must be float16 or bfloat16");
  const auto multiply =
      rows.dtype == DType::kF16
          ? (swap ? multiply_blocks<DType::kF16, true> : multiply_blocks<DType::kF16, false>)
          : (swap ? multiply_blocks<DType::kBF16, true> : multiply_blocks<DType::kBF16, false>);
  multiply({x.codes, x.scales, weight.codes, weight.scales, rows.data, x.rows, weight.rows,
            weight.columns, device.index, int(multiprocessors)},
           device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def("cuda_quantize_blocks(Tensor(a!) codes, Tensor(b!) scales, Tensor x) -> ()");
  m.def(
      "cuda_block_fp8(Tensor(a!) out, Tensor x_codes, Tensor x_scales, Tensor codes, "
      "Tensor scales, bool swap, int multiprocessors) -> ()");
}

LOWBIT_IMPLEMENTATIONS(LOWBIT_DISPATCH_KEY, m) {
  m.impl("cuda_quantize_blocks", TORCH_BOX(&quantize_op));
  m.impl("cuda_block_fp8", TORCH_BOX(&product_op));
}

}  // namespace lowbit::cuda
