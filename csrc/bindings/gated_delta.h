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

// A sequence's last tokens may be drafts, which get results but leave its states as they were.
struct DeltaDrafts {
  std::span<const int32_t> counts = {};  // For each sequence, or empty.
  Rows saved = {};                       // Gets the inputs and then the gates of each draft.
  int64_t room = 0;
};

inline DeltaDrafts as_drafts(const GatedDelta& layer, const OptionalTensor& drafts,
                             const OptionalTensor& saved) {
  require(drafts.has_value() == saved.has_value(), "drafts and saved go together");
  if (!drafts) return {};
  const Rows rows = as_rows(*saved, "saved", layer.channels() + 2 * layer.value_heads);
  require(rows.dtype == DType::kF32 && drafts->numel() > 0,
          "saved must be float32, and drafts must not be empty");
  const size_t count = drafts->numel();
  return {
      {as_array<int32_t>(*drafts, "drafts", ScalarType::Int, count), count}, rows, saved->size(0)};
}

inline void save_drafts(const GatedDelta& layer, const DeltaDrafts& drafts) {
  const Sequences& all = layer.sequences;
  require(all.count <= std::ssize(drafts.counts), "drafts must have a count for each sequence");
  for (int64_t sequence = 0, row = 0; sequence < all.count; ++sequence) {
    const int64_t count = drafts.counts[sequence], end = all.query_starts[sequence + 1];
    require(0 <= count && count <= std::min(end - all.query_starts[sequence], drafts.room - row),
            "sequence ", sequence, " cannot have ", count, " drafts");
    for (int64_t token = end - count; token < end; ++token) {
      float* to = static_cast<float*>(drafts.saved.at(row++));
      kernels().to_float(layer.inputs.at(token), layer.inputs.dtype, layer.channels(), to);
      kernels().to_float(layer.gates.at(token), layer.gates.dtype, 2 * layer.value_heads,
                         to + layer.channels());
    }
  }
}

inline void run_gated_delta(const GatedDelta& layer, const DeltaDrafts& drafts) {
  const Sequences& all = layer.sequences;
  if (!drafts.counts.empty()) save_drafts(layer, drafts);
  parallel_for(all.count * layer.key_heads, [&](int64_t task) {
    const int64_t sequence = task % all.count;  // So each thread has a share of a long prompt.
    run_key_head(layer, sequence, task / all.count,
                 drafts.counts.empty() ? 0 : drafts.counts[sequence]);
  });
}

}  // namespace lowbit
