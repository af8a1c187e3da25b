#include <algorithm>

#include "cpu/dequantize.h"
#include "cpu/kernel_table.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

constexpr int64_t kSpan = 1024;  // Columns that stay in the cache between the three passes.
constexpr int64_t kRowsPerTask = 16;

int zero_point(const Nibbles& weight, int64_t flat_row, int64_t group) {
  if (weight.zeros == nullptr) return 8;
  const int64_t expert = flat_row / weight.rows, row = flat_row % weight.rows;
  const int64_t pair = expert * ceil_div(weight.rows, 2) + row / 2;
  return weight.zeros[pair * weight.groups + group] >> row % 2 * 4 & 15;
}

void dequantize_span(const Nibbles& weight, int64_t row, int64_t first, const Rows& out) {
  const int64_t count = std::min(kSpan, weight.columns - first);
  const uint8_t* bytes = weight.codes + (row * weight.columns + first) / 2;
  const uint8_t flip = weight.is_signed ? 0x88 : 0;  // Makes two's complement an offset of 8.
  uint8_t codes[kSpan];
  for (int64_t i = 0; i < count / 2; ++i) {
    codes[2 * i] = (bytes[i] ^ flip) & 15;
    codes[2 * i + 1] = (bytes[i] ^ flip) >> 4;
  }
  const int64_t size = weight.columns / weight.groups;
  const int64_t first_group = first / size, groups = ceil_div(first + count, size) - first_group;
  float scales[kSpan], values[kSpan];
  kernels().to_float(weight.scales.at(row, first_group), weight.scales.dtype, groups, scales);
  for (int64_t g = 0, i = 0; g < groups; ++g) {
    const int zero = zero_point(weight, row, first_group + g);
    const int64_t end = std::min(count, (first_group + g + 1) * size - first);
    for (; i < end; ++i) values[i] = float(codes[i] - zero) * scales[g];
  }
  kernels().from_float(values, count, out.dtype, out.at(row, first));
}

}  // namespace

void dequantize_nibbles(const Nibbles& weight, const Rows& out) {
  parallel_for(weight.experts * weight.rows, kRowsPerTask, [&](int64_t row) {
    for (int64_t first = 0; first < weight.columns; first += kSpan) {
      dequantize_span(weight, row, first, out);
    }
  });
}

}  // namespace lowbit
