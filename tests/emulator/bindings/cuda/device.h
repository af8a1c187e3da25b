// The twin of csrc/bindings/cuda/device.h: the same operators, on CPU tensors.
#pragma once

#include "bindings/tensors.h"
#include "cuda/launch.h"

#define LOWBIT_DISPATCH_KEY CPU

namespace lowbit::cuda {

struct OnDevice {
  explicit OnDevice(const Tensor&) {}
  bool holds(const Tensor& tensor) const { return tensor.is_cpu(); }

  const int index = 0;
  Stream stream = nullptr;
};

}  // namespace lowbit::cuda
