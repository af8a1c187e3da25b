// One token's fp32 inputs times an unpacked matrix, row by row as vLLM keeps an adapter's factors.
// Tile: kLanes rows by all columns. Nothing has to divide, and nothing is read past the end.
#pragma once

#include "cpu/simd/vector.h"

namespace lowbit::LOWBIT_ISA {

// Up to kLanes rows from `first` on. Each has a lane of the result.
template <DType Type>
LOWBIT_INLINE Floats dot_rows(const char* first, int rows, int64_t columns, const float* x) {
  const char* starts[kLanes];
  Floats sums[kLanes] = {};
  LOWBIT_UNROLL for (int r = 0; r < kLanes; ++r) {
    starts[r] = first + std::min(r, rows - 1) * columns * size_of(Type);
  }
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    const Floats inputs = load<Floats>(x + column);
    LOWBIT_UNROLL for (int r = 0; r < kLanes; ++r) {
      sums[r] = fma(load_floats<Type>(starts[r] + column * size_of(Type)), inputs, sums[r]);
    }
  }
  // Half a vector is common: a rank of 8 on 16 lanes.
  const auto add_tail = [&](int count) __attribute__((always_inline)) {
    Floats inputs{};
    std::memcpy(&inputs, x + column, count * sizeof(float));
    LOWBIT_UNROLL for (int r = 0; r < kLanes; ++r) {
      char tail[sizeof(Floats)] = {};
      std::memcpy(tail, starts[r] + column * size_of(Type), count * size_of(Type));
      sums[r] = fma(load_floats<Type>(tail), inputs, sums[r]);
    }
  };
  if (columns - column == kLanes / 2) {
    add_tail(kLanes / 2);
  } else if (column < columns) {
    add_tail(columns - column);
  }
  Ints bits[kLanes];
  LOWBIT_UNROLL for (int r = 0; r < kLanes; ++r) bits[r] = Ints(sums[r]);
  return Floats(fold_lanes(bits, [](Ints a, Ints b) { return Ints(Floats(a) + Floats(b)); }));
}

inline void multiply_plain(const Rows& matrix, int64_t rows, const float* x, float* out) {
  with_dtype(matrix.dtype, [&](auto type) {
    const auto dots = [&](int64_t row, int count) __attribute__((always_inline)) {
      return dot_rows<type>(static_cast<const char*>(matrix.at(row)), count, matrix.stride, x);
    };
    int64_t row = 0;
    for (; row + kLanes <= rows; row += kLanes) store(out + row, dots(row, kLanes));
    if (row == rows) return;
    const Floats last = dots(row, rows - row);
    std::memcpy(out + row, &last, (rows - row) * sizeof(float));
  });
}

}  // namespace lowbit::LOWBIT_ISA
