// Gated linear attention, as in Qwen3.5: a short causal convolution, then the delta rule.
//
// A sequence has two fp32 states. Its history is the last inputs, as [taps - 1][channels]. Its
// memory is a matrix for each value head, as [value_size / 16][key_size][16]. Tokens are taken one
// at a time, so a result does not depend on how its prompt was chunked.
#pragma once

#include "cpu/attention.h"

namespace lowbit {

constexpr int kMemoryColumns = 16;

struct GatedDelta {
  Rows inputs;  // The channels: all the queries, then the keys, then the values.
  Rows gates;   // For each value head, how much is written; then, how much is forgotten.
  Rows out;
  Sequences sequences;  // Each has one block: its place in the states.
  Rows histories;
  Rows memories;
  int key_heads, value_heads, key_size, value_size, taps;
  const float* filters;      // [taps][channels], the oldest input's first.
  const float* log_rates;    // [value_heads]
  const float* rate_biases;  // [value_heads]

  int group() const { return value_heads / key_heads; }
  int64_t channels() const {
    return int64_t{2} * key_heads * key_size + int64_t{value_heads} * value_size;
  }
};

// One sequence's tokens, for one key head and the value heads that share it. The last `drafts`
// tokens leave no trace in the states.
void run_key_head(const GatedDelta& layer, int64_t sequence, int key_head, int drafts);

}  // namespace lowbit
