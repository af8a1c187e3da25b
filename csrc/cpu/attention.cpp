#include "cpu/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/attention_tasks.h"
#include "cpu/kernel_table.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

constexpr int kTokensPerWrite = 32;

template <class Element>
void scatter_key(const char* key, int size, char* to) {
  for (int i = 0; i < size; ++i) {
    store(to + i * kKeyPanel * sizeof(Element), load<Element>(key + i * sizeof(Element)));
  }
}

// To the nearest value, and between two to the even one.
template <int MantissaBits>
uint8_t to_fp8(float value) {
  constexpr int kBias = (1 << (6 - MantissaBits)) - 1, kShift = 23 - MantissaBits;
  constexpr float kLargest = MantissaBits == 3 ? 448 : 57344;
  constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1));
  if (value != value) return 0x7F;
  const uint8_t sign = std::signbit(value) << 7;
  const float magnitude = std::min(std::abs(value), kLargest);
  if (magnitude < kSmallestNormal) {
    return sign | std::lrint(magnitude * ((1 << MantissaBits) / kSmallestNormal));
  }
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude);
  const uint32_t rounded = (bits + (1 << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
  return sign | (rounded - ((127 - kBias) << MantissaBits));
}

void copy_head(const Heads& from, int64_t token, int head, int size, CacheType type, char* to) {
  float values[kMaxHeadSize];
  kernels().to_float(from.at(token, head), from.tokens.dtype, size, values);
  if (!is_fp8(type)) return kernels().from_float(values, size, DType(type), to);
  std::transform(values, values + size, to, type == CacheType::kE4M3 ? to_fp8<3> : to_fp8<2>);
}

}  // namespace

void write_cache(const Heads& keys, const Heads& values, const int64_t* slots, int64_t tokens,
                 const PagedCache& cache) {
  const auto scatter = size_of(cache.type) == 4   ? scatter_key<uint32_t>
                       : size_of(cache.type) == 2 ? scatter_key<uint16_t>
                                                  : scatter_key<uint8_t>;
  parallel_for(tokens, kTokensPerWrite, [&](int64_t token) {
    if (slots[token] < 0) return;
    const int64_t block = slots[token] / cache.block_size;
    const int64_t offset = slots[token] % cache.block_size;
    for (int head = 0; head < cache.heads; ++head) {
      copy_head(values, token, head, cache.value_stride(), cache.type,
                cache.value(block, head, offset));
      if (cache.is_latent) continue;
      char key[kMaxHeadSize * sizeof(float)];
      copy_head(keys, token, head, cache.key_size, cache.type, key);
      scatter(key, cache.key_size, cache.key(block, head, offset));
    }
  });
}

void attend(const Attention& attention) {
  const AttentionTasks tasks(attention, thread_count());
  parallel_for(tasks.tiles.size(),
               [&](int64_t task) { kernels().attend(attention, tasks.tiles[task]); });
  const int pieces = ceil_div(attention.cache.value_size, kMergeColumns);
  parallel_for(tasks.merges.size() * pieces, [&](int64_t task) {
    const auto& [tile, row] = tasks.merges[task / pieces];
    kernels().merge_segments(attention, tile, row, task % pieces * kMergeColumns);
  });
}

}  // namespace lowbit
