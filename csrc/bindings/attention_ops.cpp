// torch.ops.lowbit: write_cache, paged_attention and encoder_attention.
#include "bindings/attention.h"
#include "cpu/encoder_attention.h"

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

void encoder_attention_op(Tensor out, Tensor query, Tensor keys, Tensor values, Tensor query_starts,
                          double scale, int64_t window, double soft_cap,
                          OptionalTensor distance_biases) {
  require(out.dim() == 3 && query.dim() == 3 && keys.dim() == 3 && values.dim() == 3 &&
              query.size(2) == keys.size(2) && out.size(2) == values.size(2),
          "expected tensors of [tokens, heads, head size], with queries as long as keys and "
          "outputs as long as values");
  const PagedCache pages = passing_cache(keys.size(1), keys.size(2), values.size(2));
  const int64_t tokens = query.size(0), heads = query.size(1);
  Attention attention = with_distance_biases(
      attention_settings(pages, heads, scale, window, soft_cap, {}, {}), distance_biases);
  attention.query = lowbit::as_heads(query, "query", tokens, heads);
  attention.out = lowbit::as_heads(out, "out", tokens, heads);
  attend_to_all(attention, lowbit::as_heads(keys, "keys", tokens, pages.heads),
                lowbit::as_heads(values, "values", tokens, pages.heads),
                as_starts(query_starts, tokens));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def("write_cache(Tensor(a!) cache, Tensor keys, Tensor? values, Tensor slots) -> ()");
  m.def(
      "paged_attention(Tensor(a!) out, Tensor query, Tensor cache, Tensor query_starts, "
      "Tensor lengths, Tensor block_table, float scale, int window, float soft_cap, "
      "Tensor? alibi_slopes, Tensor? sinks, Tensor? last_visible=None) -> ()");
  m.def(
      "encoder_attention(Tensor(a!) out, Tensor query, Tensor keys, Tensor values, "
      "Tensor query_starts, float scale, int window, float soft_cap, "
      "Tensor? distance_biases=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("write_cache", TORCH_BOX(&write_cache_op));
  m.impl("paged_attention", TORCH_BOX(&paged_attention_op));
  m.impl("encoder_attention", TORCH_BOX(&encoder_attention_op));
}

}  // namespace lowbit
