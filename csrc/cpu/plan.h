// A forward pass as a list of instructions, which runs without Python or torch.
//
// Every value is fp32. One that whole-batch work reads or writes is kept in the token's row of
// the arena. The others are temporary: they stay in the cache of the thread that has the token.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <span>

#include "cpu/kernel_table.h"
#include "cpu/row_ops.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {

// What changes from step to step for the layers that share a block table.
struct CacheGroup {
  const int64_t* slots;
  Sequences sequences;
  const int32_t* last_visible;  // Null unless the step has an image whose tokens see each other.
  std::span<const int32_t> starts;  // All that layers without a cache have.
};

struct PlanBatch {
  Rows arena;
  int64_t tokens;
  std::span<const CacheGroup> groups;
  Rows probes = {};  // Only while a plan is checked.
  void* activations = nullptr;
  std::atomic<bool> has_bad_index = false;

  Rows kept(Place place) const { return {arena.at(0, place.offset), DType::kF32, arena.stride}; }

  // A bad index is read as 0, and noted for the caller to report.
  int64_t as_index(float value, int64_t count) {
    if (value >= 0 && value < count) return value;
    has_bad_index = true;
    return 0;
  }
};

class Plan {
 public:
  // Runs for each token on any thread.
  using TokenWork = std::function<void(PlanBatch&, const Frame&, int64_t token)>;
  using BatchWork = std::function<void(PlanBatch&)>;

  Plan(std::vector<float> constants, int64_t temporary_floats)
      : constants_(std::move(constants)), temporary_bytes_(temporary_floats * sizeof(float)) {}

  void add(TokenWork work) { open_stage().token_work.push_back(std::move(work)); }
  void add(BatchWork work) { open_stage().batch_work = std::move(work); }
  void reserve_activations(int64_t bytes) {
    activation_bytes_ = std::max(activation_bytes_, bytes);
  }

  // What follows runs apart from what came before. Segments are numbered from 0.
  void end_segment() { segments_.emplace_back(); }
  int segments() const { return segments_.size() - 1; }

  void run(int segment, PlanBatch& batch) {
    thread_local Scratch activations, temporaries;
    batch.activations = activations.take(activation_bytes_ * batch.tokens);
    for (const Stage& stage : segments_[segment]) {
      parallel_for(stage.token_work.empty() ? 0 : batch.tokens, [&](int64_t token) {
        const Frame frame{{constants_.data(), static_cast<float*>(batch.arena.at(token)),
                           static_cast<float*>(temporaries.take(temporary_bytes_))}};
        for (const TokenWork& work : stage.token_work) work(batch, frame, token);
      });
      if (batch.has_bad_index) return;
      if (stage.batch_work) stage.batch_work(batch);
    }
  }

 private:
  struct Stage {
    std::vector<TokenWork> token_work;
    BatchWork batch_work;
  };

  Stage& open_stage() {
    std::vector<Stage>& stages = segments_.back();
    return stages.empty() || stages.back().batch_work ? stages.emplace_back() : stages.back();
  }

  std::vector<float> constants_;
  int64_t temporary_bytes_;
  int64_t activation_bytes_ = 0;  // For one token.
  std::vector<std::vector<Stage>> segments_{1};
};

}  // namespace lowbit
