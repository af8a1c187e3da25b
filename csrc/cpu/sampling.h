// Choosing a token from one row of logits.
#pragma once

#include <limits>

#include "common.h"

namespace lowbit {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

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

// Masks all but the k largest logits, and then all but the fewest of those whose
// probabilities add up to p. Among equals, the lower id is kept.
void keep_top(float* logits, int64_t count, int64_t k, float p);

}  // namespace lowbit
