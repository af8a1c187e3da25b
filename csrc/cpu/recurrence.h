// Layers that keep a state of fixed size for each sequence, and move it on by a rule.
//
// Everything is fp32. A state has a matrix for each head, as [columns / 16][rows][16], and starts
// as zeros. A rule takes tokens in order, so no result depends on how a prompt was chunked.
//
//   Rule         A token's inputs       Its gates, each by head   Weights, each by head
//   convolution  One for each column    None                      rows + 1 taps, the oldest input's
//                                                                 first; a bias (each by column)
//   delta rule   Queries, keys, values  Written, forgotten        Log of the rate, its bias
//   state space  Values, keys, queries  Step                      Rate, the step's bias, least and
//                                                                 greatest step, skip
//
// A head has a value for each column. The heads of a group share a key and a query, each with an
// element for each row. A convolution has one head and no group, and its rows are the last inputs.
#pragma once

#include <span>

#include "cpu/attention.h"

namespace lowbit {

constexpr int kStripColumns = 16;

enum class Rule { kConvolution, kSiluConvolution, kDeltaRule, kStateSpace };

struct Recurrence {
  Rule rule;
  int64_t groups, heads, rows, columns;
  const float* weights = nullptr;
  Rows states = {}, inputs = {}, gates = {}, out = {};
  Sequences sequences = {};  // Each has one block: its row of the states.

  // What differs between the rules. A part of a state moves on without the others.
  struct Counts {
    int64_t gates, weights, parts;
  };
  Counts counts() const {
    if (rule == Rule::kDeltaRule) return {2 * heads, 2 * heads, groups};
    if (rule == Rule::kStateSpace) return {heads, 5 * heads, heads};
    return {0, (rows + 2) * columns, columns / kStripColumns};
  }
  bool is_convolution() const { return rule <= Rule::kSiluConvolution; }
  int64_t out_size() const { return heads * columns; }
  int64_t input_size() const { return 2 * groups * rows + out_size(); }
  int64_t state_size() const { return rows * out_size(); }

  float* inputs_of(int64_t token) const { return static_cast<float*>(inputs.at(token)); }
  float* gates_of(int64_t token) const { return static_cast<float*>(gates.at(token)); }
  float* out_of(int64_t token) const { return static_cast<float*>(out.at(token)); }
};

// Some tokens of one sequence, for some parts of its state.
struct RecurrentTask {
  int64_t first_token, end_token;
  int64_t first_part, end_part;
  float* state;  // Of the first of those parts.
};

// The last drafts[s] tokens of sequence s get their results, but leave no trace in its state.
// `drafts` may be empty.
void recur(const Recurrence& layer, std::span<const int32_t> drafts);

}  // namespace lowbit
