// The operators that vLLM's CPU model runner calls in torch.ops._C, and its CUDA wheel lacks.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <vector>

namespace lowbit {

struct RunnerOp {
  const char* name;
  const char* signature;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
};

std::vector<RunnerOp> batch_ops();
std::vector<RunnerOp> sampling_ops();

// Not done at load, because a CPU build of vLLM brings its own.
std::vector<std::string> runner_op_names();
void define_runner_op(const std::string& name);

}  // namespace lowbit
