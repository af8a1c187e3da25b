// The runner's sampling operators. Row i of the logits belongs to request expanded_idx_mapping[i].
#include <algorithm>
#include <cmath>
#include <span>

#include "bindings/memory.h"
#include "bindings/runner/registry.h"
#include "bindings/runner/table.h"
#include "cpu/sampling.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// The noise is always computed in double precision. A draft takes noise of its own.
Tensor gumbel_sample(Tensor logits, Tensor expanded_idx_mapping, Tensor temperature, Tensor seeds,
                     Tensor positions, bool apply_temperature, bool is_drafting,
                     bool /*use_fp64*/) {
  require(logits.dim() == 2 && logits.size(1) > 0, "logits must be a matrix with columns");
  const int64_t rows = logits.size(0), vocabulary = logits.size(1);
  const Rows values = as_rows(logits, "logits", vocabulary);
  LOWBIT_INTS(requests, expanded_idx_mapping);
  LOWBIT_INTS(seed, seeds);
  LOWBIT_INTS(position, positions);
  const FloatTable temperatures(temperature, "temperature");
  struct Draw {
    float temperature;
    uint64_t seed;
    uint64_t position;
  };
  std::vector<Draw> draws(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t request = requests(row);
    if (request < 0 || temperatures(request) == 0) continue;
    draws[row] = {apply_temperature ? float(temperatures(request)) : 1.0f, uint64_t(seed(request)),
                  uint64_t(position(row)) * 2 + is_drafting};
  }
  Tensor sampled = new_tensor({rows}, ScalarType::Long);
  int64_t* tokens = static_cast<int64_t*>(sampled.data_ptr());
  parallel_for(rows, [&](int64_t row) {
    const Logits choices{values.at(row), values.dtype, vocabulary};
    const Draw& draw = draws[row];
    tokens[row] = draw.temperature == 0
                      ? greedy_token(choices)
                      : sample_token(choices, draw.temperature, draw.seed, draw.position);
  });
  return sampled;
}

struct Listed {
  float* logit;
  float before;
};

// The logits of the first counts(request) tokens in that request's row of `ids`.
std::vector<Listed> listed(std::span<float> row, const IntTable& ids, const IntTable& counts,
                           int64_t request) {
  std::vector<Listed> found;
  for (int64_t i = 0; i < counts(request); ++i) {
    const int64_t token = ids(request, i);
    require(0 <= token && token < std::ssize(row), "token ", token, " is outside the vocabulary");
    found.push_back({&row[token], row[token]});
  }
  return found;
}

void restore(const std::vector<Listed>& tokens) {
  for (const Listed& token : tokens) *token.logit = token.before;
}

void apply_logit_bias(Tensor logits, Tensor expanded_idx_mapping, Tensor positions,
                      Tensor num_allowed_token_ids, Tensor allowed_token_ids, Tensor num_logit_bias,
                      Tensor logit_bias_token_ids, Tensor logit_bias, Tensor min_lens,
                      Tensor num_stop_token_ids, Tensor restore_when_all_masked,
                      Tensor stop_token_ids, bool check_all_masked_rows) {
  require(logits.dim() == 2 && logits.scalar_type() == ScalarType::Float,
          "logits must be a float32 matrix");
  const size_t vocabulary = logits.size(1);
  const Rows values = as_rows(logits, "logits", vocabulary);
  LOWBIT_INTS(requests, expanded_idx_mapping);
  LOWBIT_INTS(position, positions);
  LOWBIT_INTS(allowed_counts, num_allowed_token_ids);
  LOWBIT_INTS(allowed_ids, allowed_token_ids);
  LOWBIT_INTS(bias_counts, num_logit_bias);
  LOWBIT_INTS(bias_ids, logit_bias_token_ids);
  LOWBIT_INTS(shortest, min_lens);
  LOWBIT_INTS(stop_counts, num_stop_token_ids);
  LOWBIT_INTS(may_restore, restore_when_all_masked);
  LOWBIT_INTS(stop_ids, stop_token_ids);
  const FloatTable biases(logit_bias, "logit_bias");
  for (int64_t i = 0; i < logits.size(0); ++i) {
    const std::span row(static_cast<float*>(values.at(i)), vocabulary);
    const int64_t request = requests(i);
    if (const auto allowed = listed(row, allowed_ids, allowed_counts, request); !allowed.empty()) {
      std::fill(row.begin(), row.end(), kMasked);
      restore(allowed);
    }
    int64_t column = 0;
    for (const Listed& token : listed(row, bias_ids, bias_counts, request)) {
      *token.logit += biases(request, column++);
    }
    if (position(i) + 1 >= shortest(request)) continue;
    const auto stops = listed(row, stop_ids, stop_counts, request);
    for (const Listed& token : stops) *token.logit = kMasked;
    // A finished grammar allows nothing but a stop, and then outranks the minimum length.
    if (check_all_masked_rows && may_restore(request) &&
        std::all_of(row.begin(), row.end(), [](float logit) { return logit == kMasked; })) {
      restore(stops);
    }
  }
}

}  // namespace

std::vector<RunnerOp> sampling_ops() {
  return {
      {"gumbel_sample_cpu",
       "(Tensor logits, Tensor expanded_idx_mapping, Tensor temperature, Tensor seeds, "
       "Tensor positions, bool apply_temperature, bool is_drafting, bool use_fp64) -> Tensor",
       TORCH_BOX(&gumbel_sample)},
      {"apply_logit_bias_cpu",
       "(Tensor(a!) logits, Tensor expanded_idx_mapping, Tensor positions, "
       "Tensor num_allowed_token_ids, Tensor allowed_token_ids, Tensor num_logit_bias, "
       "Tensor logit_bias_token_ids, Tensor logit_bias, Tensor min_lens, "
       "Tensor num_stop_token_ids, Tensor restore_when_all_masked, Tensor stop_token_ids, "
       "bool check_all_masked_rows) -> ()",
       TORCH_BOX(&apply_logit_bias)},
  };
}

}  // namespace lowbit
