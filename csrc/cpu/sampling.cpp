#include "cpu/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "cpu/kernel_table.h"

namespace lowbit {
namespace {

constexpr int64_t kBatch = 1024;
constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

// The finalizer of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

template <class Visit>
void for_each_logit(const Logits& logits, const Visit& visit) {
  const char* bytes = static_cast<const char*>(logits.data);
  for (int64_t first = 0; first < logits.count; first += kBatch) {
    float values[kBatch];
    const int64_t count = std::min(kBatch, logits.count - first);
    kernels().to_float(bytes + first * size_of(logits.dtype), logits.dtype, count, values);
    for (int64_t i = 0; i < count; ++i) visit(first + i, values[i]);
  }
}

}  // namespace

int64_t greedy_token(const Logits& logits) {
  int64_t chosen = 0;
  float best = -std::numeric_limits<float>::infinity();
  for_each_logit(logits, [&](int64_t token, float logit) {
    if (logit > best) [[unlikely]] {
      best = logit;
      chosen = token;
    }
  });
  return chosen;
}

int64_t sample_token(const Logits& logits, float temperature, uint64_t seed, uint64_t position) {
  const uint64_t stream = mix(mix(seed + kGoldenRatio) + position);
  const double inverse = 1.0 / temperature;
  int64_t chosen = 0;
  double best = -std::numeric_limits<double>::infinity();
  for_each_logit(logits, [&](int64_t token, float logit) {
    const uint64_t random = mix(stream + token * kGoldenRatio) | 1;
    // For a uniform u the noise -log(-log(1 - u)) is below -log(u), which u's leading zeros
    // bound. That spares nearly every token its two logarithms.
    if (!(logit * inverse + (std::countl_zero(random) + 1) * M_LN2 > best)) return;
    const double uniform = std::min(random * 0x1p-64, 1 - 0x1p-53);
    const double score = logit * inverse - std::log(-std::log1p(-uniform));
    if (score > best) {
      best = score;
      chosen = token;
    }
  });
  return chosen;
}

}  // namespace lowbit
