#include "cpu/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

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
void for_each_batch(const Logits& logits, const Visit& visit) {
  const char* bytes = static_cast<const char*>(logits.data);
  for (int64_t first = 0; first < logits.count; first += kBatch) {
    float values[kBatch];
    const int64_t count = std::min(kBatch, logits.count - first);
    kernels().to_float(bytes + first * size_of(logits.dtype), logits.dtype, count, values);
    visit(first, std::span<const float>(values, count));
  }
}

template <class Visit>
void for_each_logit(const Logits& logits, const Visit& visit) {
  for_each_batch(logits, [&](int64_t token, std::span<const float> values) {
    for (const float logit : values) visit(token++, logit);
  });
}

void keep_top_k(float* logits, int64_t count, int64_t k) {
  std::vector<float> best;
  float cutoff = kMasked;
  const auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end(), std::greater());
    cutoff = best[k - 1];
    best.resize(k);
  };
  for (int64_t i = 0; i < count; ++i) {
    if (logits[i] > cutoff) [[unlikely]] {
      best.push_back(logits[i]);
      if (std::ssize(best) == 2 * k) trim();
    }
  }
  if (std::ssize(best) >= k) trim();
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    kept += logits[i] >= cutoff;
    logits[i] = logits[i] >= cutoff ? logits[i] : kMasked;
  }
  for (int64_t i = count - 1; kept > k && cutoff != kMasked; --i) {
    if (logits[i] == cutoff) logits[i] = kMasked, --kept;
  }
}

struct Candidate {
  float weight;
  float logit;
  int32_t token;

  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

void keep_top_p(float* logits, int64_t count, float p) {
  const float largest = logits[greedy_token({logits, DType::kF32, count})];
  thread_local std::vector<float> weights;
  weights.resize(count);
  kernels().exponentiate(logits, count, largest, weights.data());
  const double total = std::reduce(weights.begin(), weights.end(), 0.0);
  if (!std::isfinite(total)) return;  // Some logit is infinite or NaN, or all are masked.
  // All the tokens that are lighter than this weigh less together than what p leaves out.
  const float lightest = std::min(1.0, total * (1 - p) / count);
  std::vector<Candidate> candidates;
  for (int32_t i = 0; i < count; ++i) {
    if (weights[i] >= lightest) candidates.push_back({weights[i], logits[i], i});
  }
  // Halves the range in which the sum reaches p, and so never sorts.
  auto low = candidates.begin(), high = candidates.end();
  for (double missing = total * p; high - low > 1;) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    const double weight = std::accumulate(
        low, middle, 0.0, [](double sum, const Candidate& next) { return sum + next.weight; });
    if (weight >= missing) {
      high = middle;
    } else {
      missing -= weight;
      low = middle;
    }
  }
  std::fill_n(logits, count, kMasked);
  for (auto kept = candidates.begin(); kept != high; ++kept) logits[kept->token] = kept->logit;
}

}  // namespace

void keep_top(float* logits, int64_t count, int64_t k, float p) {
  if (k < count) keep_top_k(logits, count, k);
  if (p < 1) keep_top_p(logits, count, p);
}

int64_t greedy_token(const Logits& logits) {
  int64_t chosen = 0;
  float best = kMasked;
  for_each_batch(logits, [&](int64_t first, std::span<const float> values) {
    int better = 0;  // Unlike the search, this loop becomes vector code, and most batches end here.
    for (const float logit : values) better += logit > best;
    for (int64_t i = 0; better && i < std::ssize(values); ++i) {
      if (values[i] > best) best = values[i], chosen = first + i;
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
    if (logit == kMasked) return;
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
