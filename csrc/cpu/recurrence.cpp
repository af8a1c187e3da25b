#include "cpu/recurrence.h"

#include <algorithm>

#include "cpu/kernel_table.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

constexpr int64_t kTasksPerThread = 4;  // Of each sequence.

void run_parts(const Recurrence& layer, int64_t sequence, int64_t first_part, int64_t end_part,
               int drafts) {
  const Sequences& all = layer.sequences;
  const int64_t first = all.query_starts[sequence], end = all.query_starts[sequence + 1];
  if (first == end) return;
  const int64_t part_size = layer.state_size() / layer.counts().parts;
  const int64_t size = (end_part - first_part) * part_size;
  float* state =
      static_cast<float*>(layer.states.at(all.blocks(sequence)[0], first_part * part_size));
  if (all.lengths[sequence] == end - first) std::fill_n(state, size, 0.0f);
  kernels().recur(layer, {first, end - drafts, first_part, end_part, state});
  if (drafts == 0) return;
  float* copy = static_cast<float*>(scratch(size * sizeof(float)));
  std::copy_n(state, size, copy);
  kernels().recur(layer, {end - drafts, end, first_part, end_part, copy});
}

}  // namespace

void recur(const Recurrence& layer, std::span<const int32_t> drafts) {
  const int64_t parts = layer.counts().parts, sequences = layer.sequences.count;
  // Drafts run on a copy, which stays in the cache only if it is small.
  const bool has_drafts = std::ranges::any_of(drafts, [](int32_t count) { return count > 0; });
  const int64_t shares = has_drafts && !layer.is_convolution()
                             ? parts
                             : std::min(parts, kTasksPerThread * thread_count());
  parallel_for(sequences * shares, [&](int64_t task) {
    const int64_t sequence = task % sequences;  // So each thread has a share of a long prompt.
    const int64_t share = task / sequences;
    run_parts(layer, sequence, share * parts / shares, (share + 1) * parts / shares,
              drafts.empty() ? 0 : drafts[sequence]);
  });
}

}  // namespace lowbit
