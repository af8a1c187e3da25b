#include "cpu/gated_delta.h"

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/kernel_table.h"

namespace lowbit {
namespace {

// The pieces of a sequence's states that belong to one key head.
std::vector<std::span<float>> states_of(const GatedDelta& layer, int64_t block, int64_t key_head) {
  const auto piece = [&](const Rows& states, int64_t first, int64_t count) {
    return std::span(static_cast<float*>(states.at(block, first)), count);
  };
  const int64_t keys = layer.key_size, values = int64_t{layer.group()} * layer.value_size;
  std::vector pieces{piece(layer.memories, key_head * keys * values, keys * values)};
  for (int tap = 0; tap < layer.taps - 1; ++tap) {
    const int64_t first = tap * layer.channels(), all_keys = layer.key_heads * keys;
    pieces.push_back(piece(layer.histories, first + key_head * keys, keys));
    pieces.push_back(piece(layer.histories, first + all_keys + key_head * keys, keys));
    pieces.push_back(piece(layer.histories, first + 2 * all_keys + key_head * values, values));
  }
  return pieces;
}

}  // namespace

void run_key_head(const GatedDelta& layer, int64_t sequence, int key_head, int drafts) {
  const Sequences& all = layer.sequences;
  const int32_t end = all.query_starts[sequence + 1];
  const auto run = [&](int32_t first, int32_t stop) {
    const int32_t starts[] = {first, stop}, length = all.lengths[sequence] - (end - stop);
    GatedDelta part = layer;
    part.sequences = {1, starts, &length, all.blocks(sequence), 0};
    if (first < stop) kernels().run_delta_rule(part, 0, key_head);
  };
  run(all.query_starts[sequence], end - drafts);
  if (drafts == 0) return;
  const auto pieces = states_of(layer, all.blocks(sequence)[0], key_head);
  thread_local std::vector<float> before;
  before.clear();
  for (const auto piece : pieces) before.insert(before.end(), piece.begin(), piece.end());
  run(end - drafts, end);
  const float* from = before.data();
  for (const auto piece : pieces) {
    std::copy_n(from, piece.size(), piece.data());
    from += piece.size();
  }
}

}  // namespace lowbit
