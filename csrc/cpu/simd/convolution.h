// A short causal convolution of each column with its own filter. A part is a strip of columns.
#pragma once

#include "cpu/recurrence.h"
#include "cpu/simd/nonlinearity.h"

namespace lowbit::LOWBIT_ISA {

inline void convolve(const Recurrence& layer, const RecurrentTask& task) {
  const int64_t rows = layer.rows, columns = layer.columns;
  const int64_t first = task.first_part * kStripColumns, end = task.end_part * kStripColumns;
  const bool has_silu = layer.rule == Rule::kSiluConvolution;
  for (int64_t token = task.first_token; token < task.end_token; ++token) {
    const float* inputs = layer.inputs_of(token);
    const float* next_inputs = layer.inputs_of(std::min(token + 1, task.end_token - 1));
    float* out = layer.out_of(token);
    for (int64_t column = first; column < end; column += kLanes) {
      const int64_t lane = column % kStripColumns;
      const float* filters = layer.weights + column;
      __builtin_prefetch(next_inputs + column);
      Floats later = load<Floats>(inputs + column);
      Floats sum = later * load<Floats>(filters + rows * columns);
      for (int64_t row = rows - 1; row >= 0; --row) {
        float* place = task.state + (column - lane - first) * rows + row * kStripColumns + lane;
        const Floats earlier = load<Floats>(place);
        sum = fma(earlier, load<Floats>(filters + row * columns), sum);
        store(place, std::exchange(later, earlier));
      }
      sum += load<Floats>(filters + (rows + 1) * columns);
      store(out + column, has_silu ? apply(Nonlinearity::kSilu, sum) : sum);
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
