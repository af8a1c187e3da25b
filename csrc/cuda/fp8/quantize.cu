// Activations to e4m3, with a scale for each 128 columns of a token.
#include "cuda/floats.cuh"
#include "cuda/fp8/block_fp8.h"
#include "cuda/launch.cuh"

namespace lowbit::cuda {
namespace {

constexpr int kLaneColumns = 8;
constexpr int kGroupLanes = kFp8Block / kLaneColumns;
constexpr int kThreads = kFp8TokenMultiple * kGroupLanes;  // So no block is partly idle.
constexpr float kLargestE4m3 = 448;
constexpr float kSmallestRange = 1e-30f;  // Keeps a group of zeros from dividing by zero.

__global__ void __launch_bounds__(kThreads) quantize_kernel(BlockQuantization job) {
  const int groups = job.columns / kFp8Block, group = blockIdx.x % groups;
  const int64_t token = blockIdx.x / groups * kFp8TokenMultiple + threadIdx.x / kGroupLanes;
  const int column = group * kFp8Block + threadIdx.x % kGroupLanes * kLaneColumns;
  Vector<float, kLaneColumns> values{};
  if (token < job.tokens && column < job.inputs) {
    values = load_floats<kLaneColumns>(job.x.data, token * job.x.stride + column, job.x.dtype);
  }
  float range = kSmallestRange;
  LOWBIT_UNROLL for (int i = 0; i < kLaneColumns; ++i) range = fmaxf(range, fabsf(values[i]));
  LOWBIT_UNROLL for (int lanes = kGroupLanes / 2; lanes > 0; lanes /= 2) {
    range = fmaxf(range, from_other_lane(range, lanes));
  }
  const float factor = kLargestE4m3 / range;
  Vector<uint16_t, kLaneColumns / 2> pairs;
  LOWBIT_UNROLL for (int i = 0; i < kLaneColumns / 2; ++i) {
    pairs[i] = round_e4m3_pair(values[2 * i] * factor, values[2 * i + 1] * factor);
  }
  store_vector(job.codes + token * job.columns + column, pairs);
  if (threadIdx.x % kGroupLanes == 0) {
    job.scales[int64_t(group) * job.padded_tokens + token] = range / kLargestE4m3;
  }
}

}  // namespace

void quantize(const BlockQuantization& job, Stream stream) {
  const int64_t blocks = int64_t(job.padded_tokens / kFp8TokenMultiple) * (job.columns / kFp8Block);
  launch(quantize_kernel, {stream, blocks, kThreads}, job);
}

}  // namespace lowbit::cuda
