// torch.ops.lowbit.search_int4_. It keeps to the caller's thread.
#include "bindings/tensors.h"
#include "cpu/int4_search.h"

namespace lowbit {
namespace {

void search_int4_op(Tensor scales, Tensor zeros, Tensor values, Tensor importance) {
  const int64_t columns = importance.numel(), groups = scales.numel();
  require(columns > 0 && columns % kSearchedGroup == 0, "importance must have whole groups");
  require(groups <= kMaxSize * kMaxCount, "scales is too large");
  search_int4(
      {as_array<float>(values, "values", ScalarType::Float, groups * kSearchedGroup),
       as_array<float>(importance, "importance", ScalarType::Float, columns),
       columns / kSearchedGroup, as_array<float>(scales, "scales", ScalarType::Float, groups),
       as_array<uint8_t>(zeros, "zeros", ScalarType::Byte, groups)},
      groups);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def(
      "search_int4_(Tensor(a!) scales, Tensor(b!) zeros, Tensor values, Tensor importance) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) { m.impl("search_int4_", TORCH_BOX(&search_int4_op)); }

}  // namespace lowbit
