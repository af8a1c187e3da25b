// Causal attention over a paged cache.
//
// A page holds one head of one block: its values as [block_size][value_size], then its keys as
// [block_size / 16][key_size][16], so that neither product needs a horizontal sum. Values come
// first because a vector load may run past the last one.
//
// A latent cache holds only keys, as [block_size][key_size]. A value is the start of its key.
#pragma once

#include "common.h"

namespace lowbit {

constexpr int kKeyPanel = 16;
constexpr int kMaxHeadSize = 1024;
constexpr int kMaxTileRows = 48;
// Keys are summed in segments that start at fixed positions, and these are merged in order. So
// threads can share a long context, and give the bits that one thread would.
constexpr int kSegmentKeys = 128;
constexpr int kMergeColumns = 64;  // Of a row, for one task.

// [token][head][size], with each head contiguous. Strides count elements.
struct Heads {
  Rows tokens;
  int64_t head_stride;

  void* at(int64_t token, int64_t head) const { return tokens.at(token, head * head_stride); }
};

// The floats come first, as in DType.
enum class CacheType { kF32, kF16, kBF16, kE4M3, kE5M2 };

constexpr bool is_fp8(CacheType type) { return type >= CacheType::kE4M3; }
constexpr int64_t size_of(CacheType type) { return is_fp8(type) ? 1 : size_of(DType(type)); }

struct PagedCache {
  char* pages;  // [block][head]
  CacheType type;
  int64_t block_stride, head_stride;  // In elements.
  int64_t blocks;
  int heads;
  int block_size;  // A multiple of kKeyPanel.
  int key_size;
  int value_size;
  bool is_latent;

  int value_stride() const { return is_latent ? key_size : value_size; }

  char* value(int64_t block, int head, int64_t offset) const {
    const int64_t element = block * block_stride + head * head_stride + offset * value_stride();
    return pages + element * size_of(type);
  }

  // The first element of a key that is not latent. The others follow kKeyPanel elements apart.
  char* key(int64_t block, int head, int64_t offset) const {
    const int64_t element = offset / kKeyPanel * kKeyPanel * key_size + offset % kKeyPanel;
    return value(block, head, block_size) + element * size_of(type);
  }
};

struct Sequences {
  int64_t count;
  const int32_t* query_starts;  // [count + 1]
  const int32_t* lengths;       // [count], the queries' own tokens included.
  const int32_t* block_table;
  int64_t block_table_stride;

  const int32_t* blocks(int64_t sequence) const {
    return block_table + sequence * block_table_stride;
  }
};

struct Attention {
  Heads query;
  Heads out;
  Sequences sequences;
  int heads;
  PagedCache cache;
  float scale;
  float soft_cap;             // 0 for none.
  int64_t window;             // How many keys a query sees, its own included; 0 for all.
  const float* alibi_slopes;  // [heads] or null.
  const float* sinks;         // [heads] or null.
  const int32_t* last_visible = nullptr;  // [tokens]: an image's tokens also see its later ones.
  // For a latent cache: each sequence has one query, and the block table has a slot for each key.
  bool lists_slots = false;
  // [heads][2 * bias_reach + 1], by a key's position less its query's. The ends serve all beyond.
  const float* distance_biases = nullptr;
  int32_t bias_reach = 0;

  int group() const { return heads / cache.heads; }
  // One row's sums over one segment: its values, then a line with its largest score and its total.
  int partial_floats() const { return round_up(cache.value_size, kKeyPanel) + kKeyPanel; }
};

// Query rows of one sequence that share a cached head. Row r is token r / group().
struct AttentionTile {
  int64_t sequence;
  int cache_head;
  int64_t first_row;
  int rows;
  // If threads share the keys, these are the tile's segments, and their sums as [segment][row].
  int32_t first_segment = 0, segments = 0;
  float* partials = nullptr;
};

// One token's question to the cache of an indexer (indexer.h), in fp32.
struct IndexQuery {
  const PagedCache& cache;
  const int32_t* blocks;
  int heads;
  const float* values;   // [heads][key size]
  const float* weights;  // [heads]
};

// A negative slot skips its token; the caller has checked the others. For a latent cache, pass
// the keys as the values too. An FP8 cache saturates, and has no scales of its own.
void write_cache(const Heads& keys, const Heads& values, const int64_t* slots, int64_t tokens,
                 const PagedCache& cache);

// The caller has checked the starts, the lengths and the block table.
void attend(const Attention& attention);

}  // namespace lowbit
