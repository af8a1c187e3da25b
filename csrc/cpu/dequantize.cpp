#include "cpu/dequantize.h"

#include <algorithm>

#include "cpu/kernel_table.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Rows `first_row` onwards, all in one panel, become rows `out_row` onwards of `out`.
void write_rows(const PackedWeight& weight, int64_t first_row, int rows, const Rows& out,
                int64_t out_row) {
  const Layout& layout = weight.layout;
  for (int row = 0; row < rows; ++row) clear_unmapped(weight, out, out_row + row);
  for (int64_t slab = 0; slab * kSlabColumns < layout.columns; ++slab) {
    alignas(kLineBytes) float values[kPanelRows][kSlabColumns];
    kernels().decode(weight, first_row / kPanelRows, slab, values[0]);
    for (int row = 0; row < rows; ++row) {
      write_slab(weight, slab, values[first_row % kPanelRows + row], out, out_row + row);
    }
  }
}

}  // namespace

void clear_unmapped(const PackedWeight& weight, const Rows& out, int64_t row) {
  const Layout& layout = weight.layout;
  if (layout.has_column_map) std::memset(out.at(row), 0, layout.inputs * size_of(out.dtype));
}

void write_slab(const PackedWeight& weight, int64_t slab, const float* values, const Rows& out,
                int64_t row) {
  const int64_t first = slab * kSlabColumns;
  const int count = std::min<int64_t>(kSlabColumns, weight.layout.columns - first);
  if (!weight.layout.has_column_map) {
    const int64_t inputs = std::min<int64_t>(count, weight.layout.inputs - first);
    if (inputs > 0) kernels().from_float(values, inputs, out.dtype, out.at(row, first));
    return;
  }
  char converted[kSlabColumns * sizeof(float)];
  kernels().from_float(values, count, out.dtype, converted);
  const int64_t size = size_of(out.dtype);
  for (int column = 0; column < count; ++column) {
    const int64_t input = weight.input_of(first + column);
    if (input >= 0) std::memcpy(out.at(row, input), converted + column * size, size);
  }
}

void dequantize(const PackedWeight& weight, const Rows& out) {
  parallel_for(weight.layout.panels(), [&](int64_t panel) {
    const int64_t row = panel * kPanelRows;
    write_rows(weight, row, std::min<int64_t>(kPanelRows, weight.layout.rows - row), out, row);
  });
}

void embedding(const PackedWeight& weight, const int64_t* ids, int64_t count, const Rows& out) {
  // A panel is decoded whole, so consecutive rows of it are written together.
  parallel_for(ceil_div(count, kPanelRows), [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * kPanelRows);
    for (int64_t i = task * kPanelRows, run; i < end; i += run) {
      run = 1;
      while (i + run < end && ids[i + run] == ids[i] + run && ids[i + run] % kPanelRows) ++run;
      write_rows(weight, ids[i], run, out, i);
    }
  });
}

}  // namespace lowbit
