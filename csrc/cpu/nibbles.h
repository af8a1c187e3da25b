#pragma once

#include "plain_int4.h"

namespace lowbit {

void dequantize_nibbles(const Nibbles& weight, const Rows& out);

}  // namespace lowbit
