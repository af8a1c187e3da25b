// The twin of csrc/cuda/launch.cuh.
#pragma once

#include "cuda/launch.h"
#include "threads.h"

namespace lowbit::cuda {

template <class Arguments>
void launch(void (*kernel)(Arguments), const Launch& launch, const Arguments& arguments) {
  emulator::run(launch.blocks, launch.threads, launch.shared_bytes, [&] { kernel(arguments); });
}

}  // namespace lowbit::cuda
