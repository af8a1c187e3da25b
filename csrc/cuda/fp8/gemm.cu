// Compiled once for each LOWBIT_OUT and LOWBIT_SWAPPED: one takes a minute and gigabytes.
#include "cuda/fp8/gemm.h"

namespace lowbit::cuda {

template <DType kOut, bool kIsSwapped>
void multiply_blocks(const BlockFp8Product& product, Stream stream) {
  using Config = BlockGemm<kOut, kIsSwapped>;
  typename Config::Gemm gemm;
  check(gemm.run(Config::checked_arguments(product), nullptr, static_cast<cudaStream_t>(stream)));
}

template void multiply_blocks<DType::LOWBIT_OUT, LOWBIT_SWAPPED>(const BlockFp8Product&, Stream);

}  // namespace lowbit::cuda
