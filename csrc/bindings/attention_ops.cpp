// torch.ops.lowbit: write_cache and paged_attention.
#include "bindings/attention.h"

namespace lowbit {
namespace {

Heads as_heads(const Tensor& tensor, const char* name, CacheType type, int64_t tokens,
               int64_t heads) {
  const Heads all = lowbit::as_heads(tensor, name, tokens, heads);
  require(is_fp8(type) || CacheType(all.tokens.dtype) == type, name,
          " must have the cache's dtype");
  return all;
}

PagedCache cache_for(const Tensor& cache, const Tensor& keys, const Tensor& values) {
  require(keys.dim() == 3 && values.dim() == 3, "expected tensors of [tokens, heads, head size]");
  return as_cache(cache, keys.size(2), values.size(2));
}

void write_cache_op(Tensor cache, Tensor keys, OptionalTensor values, Tensor slots) {
  const PagedCache pages = cache_for(cache, keys, values.value_or(keys));
  require(pages.is_latent != values.has_value(),
          "a latent cache takes no values, and others need them");
  const int64_t tokens = keys.size(0);
  write_cache(as_heads(keys, "keys", pages.type, tokens, pages.heads),
              as_heads(values.value_or(keys), "values", pages.type, tokens, pages.heads),
              as_slots(slots, tokens, pages), tokens, pages);
}

const int32_t* as_last_visible(const Tensor& tensor, const Sequences& all, int64_t tokens) {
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

void paged_attention_op(Tensor out, Tensor query, Tensor cache, Tensor query_starts, Tensor lengths,
                        Tensor block_table, double scale, int64_t window, double soft_cap,
                        OptionalTensor alibi_slopes, OptionalTensor sinks,
                        OptionalTensor last_visible) {
  const PagedCache pages = cache_for(cache, query, out);
  const int64_t tokens = query.size(0), heads = query.size(1);
  Attention attention =
      attention_settings(pages, heads, scale, window, soft_cap, alibi_slopes, sinks);
  attention.query = as_heads(query, "query", pages.type, tokens, heads);
  attention.out = as_heads(out, "out", pages.type, tokens, heads);
  attention.sequences = as_sequences(query_starts, lengths, block_table, tokens, pages);
  if (last_visible) {
    attention.last_visible = as_last_visible(*last_visible, attention.sequences, tokens);
  }
  attend(attention);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def("write_cache(Tensor(a!) cache, Tensor keys, Tensor? values, Tensor slots) -> ()");
  m.def(
      "paged_attention(Tensor(a!) out, Tensor query, Tensor cache, Tensor query_starts, "
      "Tensor lengths, Tensor block_table, float scale, int window, float soft_cap, "
      "Tensor? alibi_slopes, Tensor? sinks, Tensor? last_visible=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("write_cache", TORCH_BOX(&write_cache_op));
  m.impl("paged_attention", TORCH_BOX(&paged_attention_op));
}

}  // namespace lowbit
