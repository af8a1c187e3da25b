// The checks on a gated linear attention layer, and running one.
#pragma once

#include <limits>

#include "bindings/attention.h"
#include "cpu/kernel_table.h"
#include "cpu/thread_pool.h"

namespace lowbit {

// All but the inputs, the gates, the output and the sequences.
inline GatedDelta delta_settings(const Tensor& histories, const Tensor& memories,
                                 const Tensor& filters, const Tensor& log_rates,
                                 const Tensor& rate_biases, int64_t key_heads, int64_t key_size,
                                 int64_t value_size) {
  for (const int64_t size : {key_size, value_size}) {
    require(0 < size && size <= kMaxHeadSize && size % kMemoryColumns == 0,
            "head sizes must be multiples of ", kMemoryColumns, ", up to ", kMaxHeadSize);
  }
  const int64_t value_heads = log_rates.numel(), taps = filters.dim() == 2 ? filters.size(0) : 0;
  require(0 < key_heads && key_heads <= value_heads && value_heads <= kMaxCount &&
              value_heads % key_heads == 0,
          value_heads, " value heads cannot share ", key_heads, " key heads");
  require(0 < taps && taps <= kMaxCount, "filters must be a matrix with a row for each tap");
  GatedDelta layer{};
  layer.key_heads = key_heads;
  layer.value_heads = value_heads;
  layer.key_size = key_size;
  layer.value_size = value_size;
  layer.taps = taps;
  layer.histories = as_rows(histories, "histories", (taps - 1) * layer.channels());
  layer.memories = as_rows(memories, "memories", value_heads * key_size * value_size);
  require(layer.histories.dtype == DType::kF32 && layer.memories.dtype == DType::kF32 &&
              histories.size(0) == memories.size(0),
          "histories and memories must be float32, with as many rows as each other");
  layer.filters = as_array<float>(filters, "filters", ScalarType::Float, taps * layer.channels());
  layer.log_rates = as_array<float>(log_rates, "log_rates", ScalarType::Float, value_heads);
  layer.rate_biases = as_array<float>(rate_biases, "rate_biases", ScalarType::Float, value_heads);
  return layer;
}

// For checking a block table: a state is a block that holds a sequence of any length.
inline PagedCache states_as_cache(const Tensor& memories) {
  PagedCache cache{};
  cache.blocks = memories.size(0);
  cache.block_size = std::numeric_limits<int>::max();
  return cache;
}

inline void run_gated_delta(const GatedDelta& layer) {
  const Sequences& all = layer.sequences;
  parallel_for(all.count * layer.key_heads, [&](int64_t task) {
    const int64_t sequence = task % all.count;  // So each thread has a share of a long prompt.
    if (all.query_starts[sequence] == all.query_starts[sequence + 1]) return;
    kernels().run_delta_rule(layer, sequence, task / all.count);
  });
}

}  // namespace lowbit
