// The indexer of sparse attention, which chooses the earlier tokens that a token attends to.
//
// A key's score is the sum over heads of weight * max(0, query . key). The best keys are chosen,
// and among equals the earlier.
#pragma once

#include "cpu/attention.h"

namespace lowbit {

constexpr int64_t kMaxChosenPosition = 1 << 24;  // Positions travel as fp32.

struct Indexer {
  PagedCache cache;  // Latent, with one head.
  int heads;
  int most_chosen;
  Heads query = {};
  Rows weights = {};
  Sequences sequences = {};
  Rows chosen = {};  // fp32: each token's positions in rising order, and then -1.
};

// The caller has checked the sequences. Throws if one is longer than kMaxChosenPosition.
void choose_keys(const Indexer& indexer);

}  // namespace lowbit
