// The checks on a paged cache, and on a step's sequences.
#pragma once

#include <algorithm>
#include <span>

#include "bindings/tensors.h"
#include "cpu/attention.h"

namespace lowbit {

inline CacheType cache_type(const Tensor& cache) {
  if (cache.scalar_type() == ScalarType::Float8_e4m3fn) return CacheType::kE4M3;
  if (cache.scalar_type() == ScalarType::Float8_e5m2) return CacheType::kE5M2;
  return CacheType(float_dtype(cache, "a cache that is not FP8"));
}

inline PagedCache as_cache(const Tensor& cache, int64_t key_size, int64_t value_size) {
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxHeadSize,
          "head sizes must be from 1 to ", kMaxHeadSize);
  const bool is_latent = cache.dim() == 4 && cache.size(3) == key_size;
  const int64_t width = is_latent ? key_size : key_size + value_size;
  require(cache.dim() == 4 && cache.size(1) > 0 && cache.size(3) == width && cache.stride(3) == 1 &&
              cache.stride(2) == width,
          "cache must be [blocks, heads, block size, ", width, "], with contiguous pages");
  require(cache.size(2) > 0 && cache.size(2) % kKeyPanel == 0,
          "the cache's block size must be a multiple of ", kKeyPanel);
  require(cache.size(1) <= kMaxCount && std::max(cache.size(0), cache.size(2)) <= kMaxSize,
          "cache is too large");
  return {static_cast<char*>(cache.data_ptr()),
          cache_type(cache),
          cache.stride(0),
          cache.stride(1),
          cache.size(0),
          int(cache.size(1)),
          int(cache.size(2)),
          int(key_size),
          int(value_size),
          is_latent};
}

inline Heads as_heads(const Tensor& tensor, const char* name, int64_t tokens, int64_t heads) {
  require(tensor.dim() == 3 && tensor.size(0) == tokens && tensor.size(1) == heads, name,
          " must have the shape [", tokens, ", ", heads, ", head size]");
  require_unit_stride(tensor, name);
  return {{tensor.data_ptr(), float_dtype(tensor, name), tensor.stride(0)}, tensor.stride(1)};
}

inline const int64_t* as_slots(const Tensor& slots, int64_t tokens, const PagedCache& cache) {
  const int64_t capacity = cache.blocks * cache.block_size;
  const int64_t* slot = as_array<int64_t>(slots, "slots", ScalarType::Long, tokens);
  for (int64_t i = 0; i < tokens; ++i) {
    require(slot[i] < capacity, "slot ", slot[i], " is outside a cache of ", capacity);
  }
  return slot;
}

inline Sequences as_sequences(const Tensor& query_starts, const Tensor& lengths,
                              const Tensor& block_table, int64_t tokens, const PagedCache& cache) {
  const int64_t count = lengths.numel();
  require(block_table.dim() == 2 && block_table.size(0) == count &&
              block_table.scalar_type() == ScalarType::Int,
          "block_table must be int32, with a row for each sequence");
  require_unit_stride(block_table, "block_table");
  const int64_t table_width = block_table.size(1);
  const Sequences all{count,
                      as_array<int32_t>(query_starts, "query_starts", ScalarType::Int, count + 1),
                      as_array<int32_t>(lengths, "lengths", ScalarType::Int, count),
                      static_cast<const int32_t*>(block_table.data_ptr()), block_table.stride(0)};
  require(all.query_starts[0] == 0 && all.query_starts[count] == tokens,
          "query_starts must run from 0 to the number of tokens, ", tokens);
  for (int64_t s = 0; s < count; ++s) {
    const int64_t queries = int64_t{all.query_starts[s + 1]} - all.query_starts[s];
    require(0 <= queries && queries <= all.lengths[s] && all.lengths[s] <= kMaxSize, "sequence ", s,
            " has ", queries, " queries and a length of ", all.lengths[s]);
    const int64_t used = ceil_div(all.lengths[s], cache.block_size);
    require(used <= table_width, "sequence ", s, " is longer than its row of block_table");
    for (const int32_t block : std::span(all.blocks(s), used)) {
      require(0 <= block && block < cache.blocks, "block ", block, " is outside a cache of ",
              cache.blocks);
    }
  }
  return all;
}

inline const int32_t* as_last_visible(const Tensor& tensor, const Sequences& all, int64_t tokens) {
  const int32_t* last = as_array<int32_t>(tensor, "last_visible", ScalarType::Int, tokens);
  for (int64_t s = 0; s < all.count; ++s) {
    for (int64_t token = all.query_starts[s]; token < all.query_starts[s + 1]; ++token) {
      const int64_t position = all.lengths[s] - (all.query_starts[s + 1] - token);
      require(position <= last[token] && last[token] < all.lengths[s],
              "last_visible must lie between a token and the end of its sequence");
    }
  }
  return last;
}

// Of sequences that have no cache.
inline std::span<const int32_t> as_starts(const Tensor& tensor, int64_t tokens) {
  const std::span starts(as_array<int32_t>(tensor, "query_starts", ScalarType::Int, tensor.numel()),
                         tensor.numel());
  require(!starts.empty() && starts[0] == 0 && starts.back() == tokens && tokens <= kMaxSize &&
              std::ranges::is_sorted(starts),
          "query_starts must rise from 0 to the number of tokens, ", tokens);
  return starts;
}

// The sizes of the pages that attention without a cache makes for itself.
inline PagedCache passing_cache(int64_t heads, int64_t key_size, int64_t value_size) {
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxHeadSize,
          "head sizes must be from 1 to ", kMaxHeadSize);
  require(0 < heads && heads <= kMaxCount, "there cannot be ", heads, " heads of keys");
  return {.pages = nullptr,
          .type = CacheType::kF32,
          .block_stride = 0,
          .head_stride = 0,
          .blocks = 0,
          .heads = int(heads),
          .block_size = kKeyPanel,
          .key_size = int(key_size),
          .value_size = int(value_size),
          .is_latent = false};
}

// All but the query, the output and the sequences.
inline Attention attention_settings(const PagedCache& cache, int64_t heads, double scale,
                                    int64_t window, double soft_cap,
                                    const OptionalTensor& alibi_slopes,
                                    const OptionalTensor& sinks) {
  require(0 < heads && heads <= kMaxCount && heads % cache.heads == 0, heads,
          " query heads cannot share ", cache.heads, " cached ones");
  require(!cache.is_latent || cache.value_size <= cache.key_size,
          "latent values must fit in their keys");
  require(window >= 0, "window must not be negative");
  return {{},
          {},
          {},
          int(heads),
          cache,
          float(scale),
          float(soft_cap),
          window,
          as_array<float>(alibi_slopes, "alibi_slopes", ScalarType::Float, heads),
          as_array<float>(sinks, "sinks", ScalarType::Float, heads)};
}

inline Attention with_distance_biases(Attention attention, const OptionalTensor& biases) {
  if (!biases) return attention;
  require(biases->dim() == 2 && biases->size(0) == attention.heads && biases->size(1) % 2 == 1 &&
              biases->size(1) <= kMaxSize && attention.scale > 0,
          "distance_biases needs a row of odd length for each head, and a scale above 0");
  attention.distance_biases =
      as_array<float>(*biases, "distance_biases", ScalarType::Float, biases->numel());
  attention.bias_reach = biases->size(1) / 2;
  return attention;
}

}  // namespace lowbit
