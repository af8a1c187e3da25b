#include "cpu/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/kernel_table.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

constexpr int kTokensPerWrite = 32;
constexpr int kMinTileRows = 12;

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

// Large tiles share each key among more rows; small ones keep every thread busy.
int choose_tile_rows(const Attention& attention) {
  const int64_t rows =
      int64_t{attention.sequences.query_starts[attention.sequences.count]} * attention.heads;
  int tile_rows = kMaxTileRows;
  while (tile_rows > kMinTileRows && rows / tile_rows < 2 * thread_count()) tile_rows /= 2;
  return tile_rows;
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
  const int tile_rows = choose_tile_rows(attention);
  const auto rows_before = [&](int64_t sequence) {
    return int64_t{attention.sequences.query_starts[sequence]} * attention.group();
  };
  // Leaves each sequence room for all its tiles and at most one idle one, without a table.
  const auto tiles_before = [&](int64_t sequence) {
    return rows_before(sequence) / tile_rows + sequence;
  };
  const int64_t tiles = tiles_before(attention.sequences.count);
  parallel_for(tiles * attention.cache.heads, [&](int64_t task) {
    const int64_t tile = tiles - 1 - task % tiles;  // Late tiles see most keys: start them first.
    int64_t sequence = 0;
    for (int64_t end = attention.sequences.count; end - sequence > 1;) {
      const int64_t middle = (sequence + end) / 2;
      (tiles_before(middle) <= tile ? sequence : end) = middle;
    }
    const int64_t first_row = (tile - tiles_before(sequence)) * tile_rows;
    const int rows =
        std::min<int64_t>(tile_rows, rows_before(sequence + 1) - rows_before(sequence) - first_row);
    if (rows > 0) kernels().attend(attention, {sequence, int(task / tiles), first_row, rows});
  });
}

}  // namespace lowbit
