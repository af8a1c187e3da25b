// The arguments of dequant_int4, on any device.
#pragma once

#include "bindings/tensors.h"
#include "plain_int4.h"

namespace lowbit {

inline Nibbles as_nibbles(const Tensor& qweight, const Tensor& scales, const OptionalTensor& zeros,
                          bool is_signed) {
  require(qweight.dim() == 3 && scales.dim() == 3,
          "qweight must be [E, N, K / 2] and scales [E, N, groups]");
  const int64_t experts = qweight.size(0), rows = qweight.size(1), columns = 2 * qweight.size(2);
  const int64_t groups = scales.size(2), pairs = ceil_div(rows, 2);
  require(
      scales.size(0) == experts && scales.size(1) == rows && groups > 0 && columns % groups == 0,
      "scales must be [", experts, ", ", rows, ", groups], with groups that divide ", columns);
  require(!(zeros && is_signed), "signed codes have no zero point, so zeros must be None");
  require(!zeros || (zeros->dim() == 3 && zeros->size(1) == pairs && zeros->size(2) == groups),
          "zeros must be [", experts, ", ", pairs, ", ", groups, "]");
  return {as_array<uint8_t>(qweight, "qweight", ScalarType::Byte, qweight.numel()),
          {as_array<void>(scales, "scales", scales.scalar_type(), scales.numel()),
           float_dtype(scales, "scales"), groups},
          as_array<uint8_t>(zeros, "zeros", ScalarType::Byte, experts * pairs * groups),
          is_signed,
          experts,
          rows,
          columns,
          groups};
}

}  // namespace lowbit
