// The checks on a recurrent layer, and running one.
#pragma once

#include <limits>
#include <map>
#include <string>

#include "bindings/attention.h"
#include "cpu/recurrence.h"

namespace lowbit {

inline const std::map<std::string, Rule> kRules{{"convolution", Rule::kConvolution},
                                                {"silu_convolution", Rule::kSiluConvolution},
                                                {"delta_rule", Rule::kDeltaRule},
                                                {"state_space", Rule::kStateSpace}};

inline Rows as_float_rows(const Tensor& tensor, const char* name, int64_t columns) {
  const Rows rows = as_rows(tensor, name, columns);
  require(rows.dtype == DType::kF32, name, " must be float32");
  return rows;
}

// All but the inputs, the gates, the output and the sequences.
inline Recurrence recurrence_settings(const Tensor& states, const std::string& rule,
                                      const Tensor& weights, int64_t groups, int64_t heads,
                                      int64_t rows, int64_t columns) {
  require(kRules.contains(rule), "unknown rule ", rule);
  Recurrence layer{kRules.at(rule), groups, heads, rows, columns};
  const auto has_strips = [](int64_t size, int64_t most) {
    return 0 < size && size <= most && size % kStripColumns == 0;
  };
  if (layer.is_convolution()) {
    require(groups == 0 && heads == 1 && 0 <= rows && rows < kMaxCount,
            "a convolution has no group, one head, and up to ", kMaxCount, " taps");
    require(has_strips(columns, kMaxSize), "columns must be a multiple of ", kStripColumns);
  } else {
    require(0 < groups && groups <= heads && heads <= kMaxCount && heads % groups == 0, heads,
            " heads cannot form ", groups, " groups");
    require(has_strips(rows, kMaxHeadSize) && has_strips(columns, kMaxHeadSize),
            "rows and columns must be multiples of ", kStripColumns, ", up to ", kMaxHeadSize);
  }
  layer.states = as_float_rows(states, "states", layer.state_size());
  layer.weights = as_array<float>(weights, "weights", ScalarType::Float, layer.counts().weights);
  return layer;
}

// For checking a block table: a state is a block that holds a sequence of any length.
inline PagedCache states_as_cache(const Tensor& states) {
  PagedCache cache{};
  cache.blocks = states.size(0);
  cache.block_size = std::numeric_limits<int>::max();
  return cache;
}

// A sequence's last tokens may be drafts, which get results but leave its state as it was.
struct Drafts {
  std::span<const int32_t> counts = {};  // For each sequence, or empty.
  Rows saved = {};                       // Gets the inputs and then the gates of each draft.
  int64_t room = 0;
};

inline Drafts as_drafts(const Recurrence& layer, const OptionalTensor& drafts,
                        const OptionalTensor& saved) {
  require(drafts.has_value() == saved.has_value(), "drafts and saved go together");
  if (!drafts) return {};
  const Rows rows = as_float_rows(*saved, "saved", layer.input_size() + layer.counts().gates);
  const size_t count = drafts->numel();
  require(count > 0, "drafts must not be empty");
  return {
      {as_array<int32_t>(*drafts, "drafts", ScalarType::Int, count), count}, rows, saved->size(0)};
}

inline void run_recurrence(const Recurrence& layer, const Drafts& drafts) {
  if (drafts.counts.empty()) return recur(layer, {});
  const Sequences& all = layer.sequences;
  require(all.count <= std::ssize(drafts.counts), "drafts must have a count for each sequence");
  for (int64_t sequence = 0, row = 0; sequence < all.count; ++sequence) {
    const int64_t count = drafts.counts[sequence], end = all.query_starts[sequence + 1];
    require(0 <= count && count <= std::min(end - all.query_starts[sequence], drafts.room - row),
            "sequence ", sequence, " cannot have ", count, " drafts");
    for (int64_t token = end - count; token < end; ++token) {
      float* to = static_cast<float*>(drafts.saved.at(row++));
      to = std::copy_n(layer.inputs_of(token), layer.input_size(), to);
      std::copy_n(layer.gates_of(token), layer.counts().gates, to);
    }
  }
  recur(layer, drafts.counts.first(all.count));
}

}  // namespace lowbit
