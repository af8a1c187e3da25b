#include "cpu/plan.h"

#include <algorithm>

#include "cpu/dequantize.h"
#include "cpu/linear.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// A bad index is read as 0, and noted for the caller to report.
int64_t as_index(float value, int64_t count, PlanBatch& batch) {
  if (value >= 0 && value < count) return value;
  batch.has_bad_index = true;
  return 0;
}

Heads as_heads(const Rows& rows, int size) { return {rows, size}; }

}  // namespace

Plan::Plan(std::vector<float> constants, int64_t temporary_floats)
    : constants_(std::move(constants)), temporary_floats_(temporary_floats) {}

Plan::Stage& Plan::open_stage() {
  std::vector<Stage>& stages = segments_.back();
  return stages.empty() || stages.back().batch_step ? stages.emplace_back() : stages.back();
}

void Plan::add(TokenStep step) { open_stage().token_steps.push_back(std::move(step)); }
void Plan::add(BatchStep step) { open_stage().batch_step = std::move(step); }

int Plan::end_segment() {
  segments_.emplace_back();
  return segments() - 1;
}

void Plan::add_rows(RowInstruction instruction) {
  add([=](PlanBatch&, const Frame& frame, int64_t) { kernels().run_row(instruction, frame); });
}

void Plan::add_linear(const PackedWeight& weight, const Rows& bias, bool int8, Place x, Place out) {
  activation_bytes_ = std::max(activation_bytes_, Activations::bytes(weight.layout, 1, int8));
  add([=](PlanBatch& batch, const Frame& frame, int64_t token) {
    kernels().prepare(weight, frame[x], DType::kF32, {batch.activations, batch.tokens, int8},
                      token);
  });
  add([=](PlanBatch& batch) {
    multiply(weight, {batch.activations, batch.tokens, int8}, bias, batch.kept(out));
  });
}

void Plan::add_embedding(const PackedWeight& weight, Place id, Place out) {
  add([=](PlanBatch& batch, const Frame& frame, int64_t) {
    const int64_t row = as_index(*frame[id], weight.layout.rows, batch);
    embedding(weight, &row, 1, {frame[out]});
  });
}

void Plan::add_lookup(const Rows& table, int64_t rows, int64_t columns, Place index, Place out) {
  add([=](PlanBatch& batch, const Frame& frame, int64_t) {
    const void* row = table.at(as_index(*frame[index], rows, batch));
    kernels().to_float(row, table.dtype, columns, frame[out]);
  });
}

void Plan::add_top_k(int count, int k, Place x, Place values, Place indices) {
  add([=](PlanBatch&, const Frame& frame, int64_t) {
    const float* from = frame[x];
    float *best = frame[values], *where = frame[indices];
    for (int i = 0; i < count; ++i) {
      int rank = std::min(i, k);
      for (; rank > 0 && (from[i] > best[rank - 1] || from[i] != from[i]); --rank) {
        if (rank < k) best[rank] = best[rank - 1], where[rank] = where[rank - 1];
      }
      if (rank < k) best[rank] = from[i], where[rank] = i;
    }
  });
}

void Plan::add_cache_write(const PagedCache& cache, int group, Place keys, Place values) {
  add([=](PlanBatch& batch, const Frame& frame, int64_t token) {
    write_cache(as_heads({frame[keys]}, cache.key_size),
                as_heads({frame[values]}, cache.value_size), batch.groups[group].slots + token, 1,
                cache);
  });
}

void Plan::add_attention(const Attention& settings, int group, Place query, Place out) {
  add([=](PlanBatch& batch) {
    Attention attention = settings;
    attention.query = as_heads(batch.kept(query), settings.cache.key_size);
    attention.out = as_heads(batch.kept(out), settings.cache.value_size);
    attention.sequences = batch.groups[group].sequences;
    attend(attention);
  });
}

void Plan::run(int segment, PlanBatch& batch) {
  thread_local Scratch activations, temporaries;
  batch.activations = activations.take(activation_bytes_ * batch.tokens);
  for (const Stage& stage : segments_[segment]) {
    parallel_for(stage.token_steps.empty() ? 0 : batch.tokens, [&](int64_t token) {
      const Frame frame{{constants_.data(), static_cast<float*>(batch.arena.at(token)),
                         static_cast<float*>(temporaries.take(temporary_floats_ * sizeof(float)))}};
      for (const TokenStep& step : stage.token_steps) step(batch, frame, token);
    });
    if (batch.has_bad_index) return;
    if (stage.batch_step) stage.batch_step(batch);
  }
}

}  // namespace lowbit
