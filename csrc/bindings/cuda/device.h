// The GPU and the stream on which an operator runs. tests/emulator has a twin.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "bindings/tensors.h"
#include "cuda/launch.h"

#define LOWBIT_DISPATCH_KEY CUDA

namespace lowbit::cuda {

// Makes a tensor's GPU the current one for as long as it lives.
class OnDevice {
 public:
  explicit OnDevice(const Tensor& tensor) : index(tensor.get_device_index()), guard_(index) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  }

  bool holds(const Tensor& tensor) const {
    return tensor.is_cuda() && tensor.get_device_index() == index;
  }

  const int index;
  Stream stream;

 private:
  torch::stable::accelerator::DeviceGuard guard_;
};

}  // namespace lowbit::cuda
