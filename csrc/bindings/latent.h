// The checks on a layer of latent attention and on its indexer, for operators and for plans.
#pragma once

#include "bindings/adapters.h"
#include "bindings/attention.h"
#include "bindings/experts.h"
#include "cpu/indexer.h"
#include "cpu/latent.h"

namespace lowbit {

inline PagedCache as_latent_cache(const Tensor& cache, int64_t latent_size) {
  require(cache.dim() == 4 && cache.size(1) == 1, "a latent cache has one head");
  const PagedCache pages = as_cache(cache, cache.size(3), latent_size);
  require(pages.blocks * pages.block_size <= INT32_MAX, "cache is too large");
  return pages;
}

// All but what a step brings. The caller keeps the tensors alive.
inline LatentAttention latent_settings(const Tensor& cache, const Stack& keys, const Stack& values,
                                       bool keys_are_turned, double scale, int64_t window,
                                       bool quantize_activations, const OptionalTensor& adapter_a,
                                       const OptionalTensor& adapter_b) {
  const int64_t count = keys.experts();
  require(count > 0 && values.experts() == count, "each head needs its keys and its values");
  const Layout key = keys.at(0).layout, value = values.at(0).layout;
  const auto [key_size, latent_size] =
      keys_are_turned ? std::pair(key.inputs, key.rows) : std::pair(key.rows, key.inputs);
  const PagedCache pages = as_latent_cache(cache, latent_size);
  LatentAttention layer{attention_settings(pages, count, scale, window, 0, {}, {}),
                        {},
                        keys_are_turned,
                        quantize_activations,
                        int(key_size),
                        int(value.rows)};
  require(std::max(key_size + layer.rotated_size(), value.rows) <= kMaxHeadSize,
          "head sizes must be from 1 to ", kMaxHeadSize);
  for (int64_t head = 0; head < count; ++head) {
    const LatentHead& own = layer.heads.emplace_back(LatentHead{keys.at(head), values.at(head)});
    const Layout &k = own.keys.layout, &v = own.values.layout;
    require(k.rows == key.rows && k.inputs == key.inputs && v.rows == value.rows &&
                v.inputs == latent_size,
            "the matrices of head ", head, " do not fit the others");
  }
  require(adapter_a.has_value() == adapter_b.has_value(), "an adapter has two factors");
  if (adapter_a) {
    const AdapterFactor a = as_factor(*adapter_a), b = as_factor(*adapter_b);
    require(a.slots == b.slots && a.rows == b.columns && a.columns == latent_size &&
                b.rows == count * (key_size + value.rows),
            "the adapter's factors do not fit the heads");
    layer.adapter_a = a, layer.adapter_b = b;
  }
  return layer;
}

inline void set_slots(LatentAttention& layer, std::vector<int64_t> slots) {
  for (const int64_t slot : slots) {
    require(slot < layer.adapter_a.slots, "slot ", slot, " is outside a stack of ",
            layer.adapter_a.slots);
  }
  layer.slots = std::move(slots);
}

// It may have rows for more sequences than the step has.
inline const int32_t* as_expanded(const OptionalTensor& expanded, const Sequences& sequences) {
  if (!expanded) return nullptr;
  require(expanded->dim() == 2 && expanded->size(0) >= sequences.count,
          "expanded must have a row for each sequence");
  return as_array<int32_t>(*expanded, "expanded", ScalarType::Int, 2 * expanded->size(0));
}

inline int as_most_chosen(int64_t count) {
  require(0 < count && count <= kMaxChosenPosition, "a token cannot choose ", count, " keys");
  return count;
}

inline Indexer indexer_settings(const Tensor& cache, int64_t heads, int64_t most_chosen) {
  require(0 < heads && heads <= kMaxCount, "an indexer cannot have ", heads, " heads");
  return {as_latent_cache(cache, 1), int(heads), as_most_chosen(most_chosen)};
}

}  // namespace lowbit
