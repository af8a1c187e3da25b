// int4 to floats: from tensor-core order for cuBLAS, and from plain nibbles for batches of experts.
#include "cuda/floats.cuh"
#include "cuda/int4.h"
#include "cuda/launch.cuh"

namespace lowbit::cuda {
namespace {

template <class Weight>
struct Job {
  Weight weight;
  Rows out;
  int first_row = 0, end_row = 0;  // Of a packed weight.
};

constexpr int kThreads = 128;
constexpr int kStageWords = kStageColumns / kWordColumns;

// A block takes one stage of a panel, and a thread one word of each of four rows.
__global__ void __launch_bounds__(kThreads) dequantize_packed_kernel(Job<Int4Weight> job) {
  const Int4Weight& weight = job.weight;
  const int stages = weight.columns / kStageColumns;
  const int word = threadIdx.x % kStageWords, row_in_panel = threadIdx.x / kStageWords * 4;
  const int row = job.first_row + blockIdx.x / stages * kPanelRows + row_in_panel;
  const int column = blockIdx.x % stages * kStageColumns + word * kWordColumns;
  const int64_t block = int64_t(job.first_row / kPanelRows) * stages + blockIdx.x;
  const int64_t first_word = (block * kStageWords + word) * kPanelRows + row_in_panel;
  const int64_t cell = int64_t(column / weight.step) * weight.padded_rows + row;

  const auto words = load_vector<uint32_t, 4>(weight.data + weight.codes + 4 * first_word);
  const auto factors = [&](int64_t grid, DType type, int64_t outer) {
    return load_factors(weight.data + grid, cell, type,
                        outer == kAbsent ? nullptr : weight.data + outer,
                        int64_t(column / kStageColumns) * weight.padded_rows + row);
  };
  const auto scales = factors(weight.scales, weight.scale_type, weight.outer_scales);
  uint32_t zeros = weight.zero * 0x01010101u;
  if (weight.zeros != kAbsent)
    zeros = load_vector<uint32_t, 1>(weight.data + weight.zeros + cell)[0];
  Vector<float, 4> minimums{};
  if (weight.minimums != kAbsent) {
    minimums = factors(weight.minimums, weight.minimum_type, weight.outer_minimums);
  }
  LOWBIT_UNROLL for (int r = 0; r < 4; ++r) {
    const int zero = zeros >> 8 * r & 255;
    Vector<float, kWordColumns> values;
    LOWBIT_UNROLL for (int i = 0; i < kWordColumns; ++i) {
      values[i] = float(int(words[r] >> shift_of(i) & 15) - zero) * scales[r] + minimums[r];
    }
    if (row + r < job.end_row) {
      store_floats(job.out.data, (row + r - job.first_row) * job.out.stride + column, job.out.dtype,
                   values);
    }
  }
}

// A thread takes kColumns of one group.
template <int kColumns>
__global__ void __launch_bounds__(kThreads) dequantize_plain_kernel(Job<Nibbles> job) {
  const Nibbles& weight = job.weight;
  const int64_t index = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kColumns;
  const int64_t line = index / weight.columns;
  if (line >= weight.experts * weight.rows) return;
  const int64_t group = index % weight.columns / (weight.columns / weight.groups);
  const float scale =
      load_floats<1>(weight.scales.data, line * weight.groups + group, weight.scales.dtype)[0];
  int zero = 8;
  if (weight.zeros) {
    const int64_t expert = line / weight.rows, row = line % weight.rows;
    const int64_t pair = expert * ceil_div(weight.rows, 2) + row / 2;
    zero = weight.zeros[pair * weight.groups + group] >> row % 2 * 4 & 15;
  }
  uint32_t codes = kColumns == 1 ? weight.codes[index / 2] >> index % 2 * 4
                                 : load_vector<uint32_t, 1>(weight.codes + index / 2)[0];
  if (weight.is_signed) codes ^= 0x88888888;  // Two's complement, plus 8.
  Vector<float, kColumns> values;
  LOWBIT_UNROLL for (int i = 0; i < kColumns; ++i) {
    values[i] = float(int(codes >> 4 * i & 15) - zero) * scale;
  }
  store_floats(job.out.data, index, job.out.dtype, values);
}

}  // namespace

void dequantize(const Int4Weight& weight, int first_row, int rows, const Rows& out, Stream stream) {
  const int64_t blocks = int64_t(ceil_div(rows, kPanelRows)) * (weight.columns / kStageColumns);
  launch(dequantize_packed_kernel, {stream, blocks, kThreads},
         {weight, out, first_row, first_row + rows});
}

void dequantize(const Nibbles& weight, const Rows& out, Stream stream) {
  const int64_t count = weight.experts * weight.rows * weight.columns;
  const bool has_whole_words = weight.columns / weight.groups % kWordColumns == 0 &&
                               reinterpret_cast<uintptr_t>(weight.codes) % 4 == 0;
  const int64_t blocks = ceil_div(count, kThreads * (has_whole_words ? kWordColumns : 1));
  launch(has_whole_words ? dequantize_plain_kernel<kWordColumns> : dequantize_plain_kernel<1>,
         {stream, blocks, kThreads}, {weight, out});
}

}  // namespace lowbit::cuda
