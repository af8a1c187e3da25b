// Starting a kernel. tests/emulator has a twin.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace lowbit::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next kernel, which may be this one's fallback, takes the blame.
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Arguments>
void launch(void (*kernel)(Arguments), const Launch& launch, const Arguments& arguments) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  if (launch.blocks == 0) return;
  if (launch.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  if (launch.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               launch.shared_bytes));
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.blocks);
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  if (launch.may_overlap) {
    // Ask the code, not the GPU: a later GPU runs our sm_89 PTX, which does not wait.
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kernel));
    config.attrs = &overlap;
    config.numAttrs = compiled.ptxVersion >= 90;
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

}  // namespace lowbit::cuda
