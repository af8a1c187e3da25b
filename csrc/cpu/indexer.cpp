#include "cpu/indexer.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>

#include "cpu/kernel_table.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

constexpr int kKeysPerTask = 512;
constexpr int64_t kWaveScores = 4 << 20;

// A token that sees more keys than it may choose.
struct Chooser {
  int64_t token;
  const int32_t* blocks;
  int32_t keys;
  int64_t first_task;  // Its scores start at first_task * kKeysPerTask.
};

void score(const Indexer& indexer, const Chooser& chooser, int32_t begin, float* scores) {
  const int size = indexer.cache.key_size, heads = indexer.heads;
  float* values = static_cast<float*>(scratch(heads * (size + 1) * sizeof(float)));
  float* weights = values + heads * size;
  for (int head = 0; head < heads; ++head) {
    kernels().to_float(indexer.query.at(chooser.token, head), indexer.query.tokens.dtype, size,
                       values + head * size);
  }
  kernels().to_float(indexer.weights.at(chooser.token), indexer.weights.dtype, heads, weights);
  kernels().score_keys({indexer.cache, chooser.blocks, heads, values, weights}, begin,
                       std::min(chooser.keys, begin + kKeysPerTask), scores);
}

// Larger for a better key, and different for each.
uint64_t rank_of(float score, int32_t position) {
  const uint32_t bits = std::bit_cast<uint32_t>(score + 0.0f);  // Adding turns -0 into 0.
  return uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~uint32_t(position);
}

void keep_best(const float* scores, int32_t keys, int count, float* chosen) {
  uint64_t* ranks = static_cast<uint64_t*>(scratch(keys * sizeof(uint64_t)));
  for (int32_t key = 0; key < keys; ++key) ranks[key] = rank_of(scores[key], key);
  std::nth_element(ranks, ranks + keys - count, ranks + keys);
  const uint64_t lowest = ranks[keys - count];
  for (int32_t key = 0; key < keys; ++key) {
    if (rank_of(scores[key], key) >= lowest) *chosen++ = key;
  }
}

void run_wave(const Indexer& indexer, const std::vector<Chooser>& wave, int64_t tasks) {
  thread_local Scratch memory;
  float* scores = static_cast<float*>(memory.take(tasks * kKeysPerTask * sizeof(float)));
  parallel_for(tasks, [&](int64_t task) {
    const Chooser& own = std::ranges::upper_bound(wave, task, {}, &Chooser::first_task)[-1];
    score(indexer, own, (task - own.first_task) * kKeysPerTask,
          scores + own.first_task * kKeysPerTask);
  });
  parallel_for(wave.size(), [&](int64_t index) {
    const Chooser& own = wave[index];
    keep_best(scores + own.first_task * kKeysPerTask, own.keys, indexer.most_chosen,
              static_cast<float*>(indexer.chosen.at(own.token)));
  });
}

}  // namespace

void choose_keys(const Indexer& indexer) {
  const Sequences& all = indexer.sequences;
  std::vector<Chooser> wave;
  int64_t tasks = 0;
  for (int64_t s = 0; s < all.count; ++s) {
    if (all.lengths[s] > kMaxChosenPosition) {
      throw std::runtime_error("a sequence is too long for sparse attention");
    }
    for (int64_t token = all.query_starts[s]; token < all.query_starts[s + 1]; ++token) {
      const int32_t keys = all.lengths[s] - (all.query_starts[s + 1] - token) + 1;
      if (keys <= indexer.most_chosen) {
        float* chosen = static_cast<float*>(indexer.chosen.at(token));
        std::iota(chosen, chosen + keys, 0.0f);
        std::fill(chosen + keys, chosen + indexer.most_chosen, -1.0f);
        continue;
      }
      wave.push_back({token, all.blocks(s), keys, tasks});
      tasks += ceil_div(keys, kKeysPerTask);
      if (tasks * kKeysPerTask < kWaveScores) continue;
      run_wave(indexer, wave, tasks);
      wave.clear(), tasks = 0;
    }
  }
  run_wave(indexer, wave, tasks);
}

}  // namespace lowbit
