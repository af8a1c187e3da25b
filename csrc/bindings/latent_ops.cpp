// torch.ops.lowbit: latent_attention and choose_keys.
#include "bindings/latent.h"

namespace lowbit {
namespace {

Heads as_sized_heads(const Tensor& tensor, const char* name, int64_t tokens, int64_t heads,
                     int64_t size) {
  const Heads all = as_heads(tensor, name, tokens, heads);
  require(tensor.size(2) == size, "a head of ", name, " must have ", size, " values");
  return all;
}

int64_t tokens_of(const Tensor& query) {
  require(query.dim() == 3 && query.size(0) <= kMaxSize, "query must be [tokens, heads, size]");
  return query.size(0);
}

Rows as_chosen(const Tensor& chosen, int64_t tokens) {
  require(
      chosen.dim() == 2 && chosen.size(0) == tokens && chosen.scalar_type() == ScalarType::Float,
      "chosen must be float32, with a row for each token");
  return as_rows(chosen, "chosen", chosen.size(1));
}

void latent_attention_op(Tensor out, Tensor query, Tensor cache, Tensor query_starts,
                         Tensor lengths, Tensor block_table, Tensor key_data, Tensor key_table,
                         LayoutFields key_layouts, Tensor value_data, Tensor value_table,
                         LayoutFields value_layouts, bool keys_are_turned, double scale,
                         int64_t window, bool quantize_activations, OptionalTensor expanded,
                         OptionalTensor chosen, OptionalTensor adapter_a, OptionalTensor adapter_b,
                         OptionalTensor adapter_slots) {
  LatentAttention layer = latent_settings(
      cache, {key_data, key_table, key_layouts}, {value_data, value_table, value_layouts},
      keys_are_turned, scale, window, quantize_activations, adapter_a, adapter_b);
  Attention& attention = layer.attention;
  const int64_t tokens = tokens_of(query), heads = attention.heads;
  attention.query =
      as_sized_heads(query, "query", tokens, heads, layer.key_size + layer.rotated_size());
  attention.out = as_sized_heads(out, "out", tokens, heads, layer.value_size);
  attention.sequences = as_sequences(query_starts, lengths, block_table, tokens, attention.cache);
  layer.expanded = as_expanded(expanded, attention.sequences);
  if (chosen) {
    require(window == 0, "sparse attention has no window");
    layer.chosen = as_chosen(*chosen, tokens);
    layer.most_chosen = as_most_chosen(chosen->size(1));
  }
  require(adapter_slots.has_value() == adapter_a.has_value(), "an adapter needs its slots");
  if (adapter_slots) {
    const auto* slots = as_array<int64_t>(adapter_slots, "adapter_slots", ScalarType::Long, tokens);
    set_slots(layer, {slots, slots + tokens});
  }
  attend_to_latents(layer);
}

void choose_keys_op(Tensor chosen, Tensor query, Tensor weights, Tensor cache, Tensor query_starts,
                    Tensor lengths, Tensor block_table) {
  const int64_t tokens = tokens_of(query), heads = query.size(1);
  const Rows results = as_chosen(chosen, tokens);
  Indexer indexer = indexer_settings(cache, heads, chosen.size(1));
  indexer.chosen = results;
  indexer.query = as_sized_heads(query, "query", tokens, heads, indexer.cache.key_size);
  indexer.weights = as_rows(weights, "weights", heads);
  require(weights.size(0) == tokens, "weights must have a row for each token");
  indexer.sequences = as_sequences(query_starts, lengths, block_table, tokens, indexer.cache);
  choose_keys(indexer);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def(
      "latent_attention(Tensor(a!) out, Tensor query, Tensor cache, Tensor query_starts, "
      "Tensor lengths, Tensor block_table, Tensor key_data, Tensor key_table, int[] key_layouts, "
      "Tensor value_data, Tensor value_table, int[] value_layouts, bool keys_are_turned, "
      "float scale, int window, bool quantize_activations, Tensor? expanded, Tensor? chosen, "
      "Tensor? adapter_a, Tensor? adapter_b, Tensor? adapter_slots) -> ()");
  m.def(
      "choose_keys(Tensor(a!) chosen, Tensor query, Tensor weights, Tensor cache, "
      "Tensor query_starts, Tensor lengths, Tensor block_table) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("latent_attention", TORCH_BOX(&latent_attention_op));
  m.impl("choose_keys", TORCH_BOX(&choose_keys_op));
}

}  // namespace lowbit
