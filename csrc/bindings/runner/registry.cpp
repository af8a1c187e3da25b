#include "bindings/runner/registry.h"

namespace lowbit {
namespace {

std::vector<RunnerOp> all_ops() {
  std::vector<RunnerOp> ops = batch_ops();
  for (const RunnerOp& op : sampling_ops()) ops.push_back(op);
  return ops;
}

}  // namespace

std::vector<std::string> runner_op_names() {
  std::vector<std::string> names;
  for (const RunnerOp& op : all_ops()) names.push_back(op.name);
  return names;
}

void define_runner_op(const std::string& name) {
  using Library = torch::stable::detail::StableLibrary;
  static Library schemas(Library::Kind::FRAGMENT, "_C", nullptr, __FILE__, __LINE__);
  static Library kernels(Library::Kind::IMPL, "_C", "CPU", __FILE__, __LINE__);
  for (const RunnerOp& op : all_ops()) {
    if (name != op.name) continue;
    schemas.def((name + op.signature).c_str());
    kernels.impl(op.name, op.boxed);
  }
}

}  // namespace lowbit
