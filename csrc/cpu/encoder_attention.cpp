#include "cpu/encoder_attention.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/scratch.h"

namespace lowbit {

// The keys and values go into pages that last for this call, and the paged kernel does the rest.
void attend_to_all(const Attention& settings, const Heads& keys, const Heads& values,
                   std::span<const int32_t> starts) {
  const int64_t count = starts.size() - 1, tokens = starts.back();
  if (tokens == 0) return;
  std::vector<int32_t> lengths(count), last_visible(tokens);
  std::vector<int64_t> slots(tokens);
  for (int64_t s = 0; s < count; ++s) lengths[s] = starts[s + 1] - starts[s];
  const int64_t width = ceil_div(std::ranges::max(lengths), kKeyPanel);
  std::vector<int32_t> table(count * width);
  int32_t blocks = 0;
  for (int64_t s = 0; s < count; ++s) {
    const int64_t reach = settings.window ? settings.window - 1 : lengths[s];
    for (int64_t i = 0; i < lengths[s]; ++i) {
      slots[starts[s] + i] = int64_t{blocks} * kKeyPanel + i;
      last_visible[starts[s] + i] = i + std::min(reach, lengths[s] - 1 - i);
    }
    const int32_t own = ceil_div(lengths[s], kKeyPanel);
    std::iota(&table[s * width], &table[s * width] + own, blocks);
    blocks += own;
  }

  Attention attention = settings;
  PagedCache& cache = attention.cache;
  cache.blocks = blocks;
  cache.block_stride = kKeyPanel * (cache.key_size + cache.value_size);
  cache.head_stride = blocks * cache.block_stride;  // A head's pages follow each other.
  thread_local Scratch memory;
  cache.pages = static_cast<char*>(memory.take(cache.heads * cache.head_stride * sizeof(float)));
  write_cache(keys, values, slots.data(), tokens, cache);
  attention.sequences = {count, starts.data(), lengths.data(), table.data(), width};
  attention.last_visible = last_visible.data();
  attend(attention);
}

}  // namespace lowbit
