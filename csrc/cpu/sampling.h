// Choosing a token from one row of logits.
#pragma once

#include "common.h"

namespace lowbit {

struct Logits {
  const void* data;
  DType dtype;
  int64_t count;
};

// The first of the largest. NaNs never win.
int64_t greedy_token(const Logits& logits);

// Draws from softmax(logits / temperature) by adding Gumbel noise. The noise depends on the seed,
// the position and the token alone, so a seeded request is the same in any batch.
int64_t sample_token(const Logits& logits, float temperature, uint64_t seed, uint64_t position);

}  // namespace lowbit
