// From a byte for each code, in any order, to tensor-core order.
#include "cuda/int4.h"
#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"

namespace lowbit::cuda {
namespace {

constexpr int kThreads = kPanelRows * kStageColumns / kWordColumns;

__global__ void __launch_bounds__(kThreads) repack_kernel(Repack job) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int row_words = job.packed_columns / kWordColumns;
  const int64_t row = index / kPanelRows / row_words * kPanelRows + index % kPanelRows;
  const int32_t* sources = job.sources + index / kPanelRows % row_words * kWordColumns;
  uint32_t word = 0;
  LOWBIT_UNROLL for (int i = 0; i < kWordColumns; ++i) {
    const int column = sources[i];
    if (row < job.rows && 0 <= column && column < job.columns) {
      word |= (job.codes[row * job.row_stride + column * job.column_stride] & 15u) << shift_of(i);
    }
  }
  job.words[index] = word;
}

}  // namespace

void repack(const Repack& job, Stream stream) {
  const int64_t words = int64_t(job.padded_rows) * job.packed_columns / kWordColumns;
  launch(repack_kernel, {stream, words / kThreads, kThreads}, job);
}

}  // namespace lowbit::cuda
