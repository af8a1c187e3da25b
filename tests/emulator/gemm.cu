// Stands in for csrc/cuda/fp8/gemm.cu, whose instructions have no twins. It takes the real kernel's
// arguments past its can_implement, and finds each element through their strides and scale layouts.
#include <vector>

#include "cuda/fp8/gemm.h"

namespace lowbit::cuda {
namespace {

// The [rows][columns] values of one operand.
template <class Code, class Stride, class ScaleLayout>
std::vector<float> operand(const Code* codes, Stride stride, const float* scales,
                           ScaleLayout scale_layout, int rows, int columns) {
  const auto layout = cute::make_layout(cute::make_shape(rows, columns, 1), stride);
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    for (int k = 0; k < columns; ++k) {
      values.push_back(float(codes[layout(row, k, 0)]) * scales[scale_layout(row, k, 0)]);
    }
  }
  return values;
}

}  // namespace

template <DType kOut, bool kIsSwapped>
void multiply_blocks(const BlockFp8Product& product, Stream) {
  using Config = BlockGemm<kOut, kIsSwapped>;
  const auto arguments = Config::checked_arguments(product);
  const auto [m, n, k, batches] = arguments.problem_shape;
  const auto& in = arguments.mainloop;
  const auto a = operand(in.ptr_A, in.dA, in.ptr_SFA, in.layout_SFA, m, k);
  const auto b = operand(in.ptr_B, in.dB, in.ptr_SFB, in.layout_SFB, n, k);
  const auto& out = arguments.epilogue;
  const auto layout = cute::make_layout(cute::make_shape(m, n, batches), out.dD);
  for (int row = 0; row < m; ++row) {
    for (int column = 0; column < n; ++column) {
      double sum = 0;
      for (int i = 0; i < k; ++i) sum += double(a[row * k + i]) * b[column * k + i];
      const_cast<typename Config::Out*>(out.ptr_D)[layout(row, column, 0)] =
          typename Config::Out(float(out.thread.alpha * sum));
    }
  }
}

template void multiply_blocks<DType::kF16, false>(const BlockFp8Product&, Stream);
template void multiply_blocks<DType::kF16, true>(const BlockFp8Product&, Stream);
template void multiply_blocks<DType::kBF16, false>(const BlockFp8Product&, Stream);
template void multiply_blocks<DType::kBF16, true>(const BlockFp8Product&, Stream);

}  // namespace lowbit::cuda
