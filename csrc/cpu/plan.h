// A model's forward pass as a list of steps, which runs without Python or torch.
//
// Every value is fp32. One that a whole-batch step reads or writes is kept in the token's row of
// the arena. The others are temporary: they stay in the cache of the thread that has the token.
#pragma once

#include <atomic>
#include <functional>
#include <span>

#include "cpu/kernel_table.h"
#include "cpu/row_ops.h"

namespace lowbit {

// What changes from step to step for the layers that share a block table.
struct CacheGroup {
  const int64_t* slots;
  Sequences sequences;
};

struct PlanBatch {
  Rows arena;
  int64_t tokens;
  std::span<const CacheGroup> groups;
  void* activations = nullptr;
  std::atomic<bool> has_bad_index = false;

  Rows kept(Place place) const { return {arena.at(0, place.offset), DType::kF32, arena.stride}; }
};

class Plan {
 public:
  // Runs for each token on any thread.
  using TokenStep = std::function<void(PlanBatch&, const Frame&, int64_t token)>;
  using BatchStep = std::function<void(PlanBatch&)>;

  Plan(std::vector<float> constants, int64_t temporary_floats);

  void add(TokenStep step);
  void add(BatchStep step);

  void add_rows(RowInstruction instruction);
  void add_linear(const PackedWeight& weight, const Rows& bias, bool int8, Place x, Place out);
  void add_embedding(const PackedWeight& weight, Place id, Place out);
  void add_lookup(const Rows& table, int64_t rows, int64_t columns, Place index, Place out);
  // Largest first, and among equals the first.
  void add_top_k(int count, int k, Place x, Place values, Place indices);
  void add_cache_write(const PagedCache& cache, int group, Place keys, Place values);
  // Takes the tensors and the sequences from the batch, and the rest from `settings`.
  void add_attention(const Attention& settings, int group, Place query, Place out);

  // What follows runs apart from what came before. Returns the number of the finished segment.
  int end_segment();
  int segments() const { return segments_.size() - 1; }

  void run(int segment, PlanBatch& batch);

 private:
  struct Stage {
    std::vector<TokenStep> token_steps;
    BatchStep batch_step;
  };

  Stage& open_stage();

  std::vector<float> constants_;
  int64_t temporary_floats_;
  int64_t activation_bytes_ = 0;  // For one token.
  std::vector<std::vector<Stage>> segments_{1};
};

}  // namespace lowbit
