// torch.ops.lowbit: write_cache and paged_attention.
#include <algorithm>

#include "bindings/tensors.h"
#include "cpu/attention.h"

namespace lowbit {
namespace {

Heads as_heads(const Tensor& tensor, const char* name, DType dtype, int64_t tokens, int64_t heads) {
  require(tensor.dim() == 3 && tensor.size(0) == tokens && tensor.size(1) == heads, name,
          " must have the shape [", tokens, ", ", heads, ", head size]");
  require(float_dtype(tensor, name) == dtype, name, " must have the cache's dtype");
  require_unit_stride(tensor, name);
  return {{tensor.data_ptr(), dtype, tensor.stride(0)}, tensor.stride(1)};
}

PagedCache as_cache(const Tensor& cache, const Tensor& keys, const Tensor& values) {
  require(keys.dim() == 3 && values.dim() == 3, "expected tensors of [tokens, heads, head size]");
  const int64_t key_size = keys.size(2), value_size = values.size(2);
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxHeadSize,
          "head sizes must be from 1 to ", kMaxHeadSize);
  const bool is_latent = cache.dim() == 4 && cache.size(3) == key_size;
  const int64_t width = is_latent ? key_size : key_size + value_size;
  require(cache.dim() == 4 && cache.size(1) > 0 && cache.size(3) == width && cache.stride(3) == 1 &&
              cache.stride(2) == width,
          "cache must be [blocks, heads, block size, ", width, "], with contiguous pages");
  require(cache.size(2) > 0 && cache.size(2) % kKeyPanel == 0,
          "the cache's block size must be a multiple of ", kKeyPanel);
  return {{{cache.data_ptr(), float_dtype(cache, "cache"), cache.stride(0)}, cache.stride(1)},
          int(cache.size(1)),
          int(cache.size(2)),
          int(key_size),
          int(value_size),
          is_latent};
}

void write_cache_op(Tensor cache, Tensor keys, OptionalTensor values, Tensor slots) {
  const PagedCache pages = as_cache(cache, keys, values.value_or(keys));
  require(pages.is_latent != values.has_value(),
          "a latent cache takes no values, and others need them");
  const int64_t tokens = keys.size(0), capacity = cache.size(0) * pages.block_size;
  const int64_t* slot = as_array<int64_t>(slots, "slots", ScalarType::Long, tokens);
  for (int64_t i = 0; i < tokens; ++i) {
    require(slot[i] < capacity, "slot ", slot[i], " is outside a cache of ", capacity);
  }
  write_cache(as_heads(keys, "keys", pages.dtype(), tokens, pages.heads),
              as_heads(values.value_or(keys), "values", pages.dtype(), tokens, pages.heads), slot,
              tokens, pages);
}

void check_sequences(const Attention& a, int64_t tokens, int64_t table_width, int64_t blocks) {
  require(a.query_starts[0] == 0 && a.query_starts[a.sequences] == tokens,
          "query_starts must run from 0 to the number of tokens, ", tokens);
  for (int64_t s = 0; s < a.sequences; ++s) {
    const int64_t queries = int64_t{a.query_starts[s + 1]} - a.query_starts[s];
    require(0 <= queries && queries <= a.lengths[s], "sequence ", s, " has ", queries,
            " queries and a length of ", a.lengths[s]);
    const int64_t used = ceil_div(a.lengths[s], a.cache.block_size);
    require(used <= table_width, "sequence ", s, " is longer than its row of block_table");
    for (int64_t i = 0; i < used; ++i) {
      const int32_t block = a.block_table[s * a.block_table_stride + i];
      require(0 <= block && block < blocks, "block ", block, " is outside a cache of ", blocks);
    }
  }
}

void paged_attention_op(Tensor out, Tensor query, Tensor cache, Tensor query_starts, Tensor lengths,
                        Tensor block_table, double scale, int64_t window, double soft_cap,
                        OptionalTensor alibi_slopes, OptionalTensor sinks) {
  const PagedCache pages = as_cache(cache, query, out);
  const int64_t tokens = query.size(0), heads = query.size(1), sequences = lengths.numel();
  require(heads % pages.heads == 0, heads, " query heads cannot share ", pages.heads,
          " cached ones");
  require(!pages.is_latent || round_up(pages.value_size, kKeyPanel) <= pages.key_size,
          "latent values, rounded up to ", kKeyPanel, ", must fit in their keys");
  require(window >= 0, "window must not be negative");
  require(block_table.dim() == 2 && block_table.size(0) == sequences &&
              block_table.scalar_type() == ScalarType::Int,
          "block_table must be int32, with a row for each sequence");
  require_unit_stride(block_table, "block_table");
  const Attention attention{
      as_heads(query, "query", pages.dtype(), tokens, heads),
      as_heads(out, "out", pages.dtype(), tokens, heads),
      int(heads),
      pages,
      sequences,
      as_array<int32_t>(query_starts, "query_starts", ScalarType::Int, sequences + 1),
      as_array<int32_t>(lengths, "lengths", ScalarType::Int, sequences),
      static_cast<const int32_t*>(block_table.data_ptr()),
      block_table.stride(0),
      float(scale),
      float(soft_cap),
      window,
      as_array<float>(alibi_slopes, "alibi_slopes", ScalarType::Float, heads),
      as_array<float>(sinks, "sinks", ScalarType::Float, heads)};
  check_sequences(attention, tokens, block_table.size(1), cache.size(0));
  attend(attention);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lowbit, m) {
  m.def("write_cache(Tensor(a!) cache, Tensor keys, Tensor? values, Tensor slots) -> ()");
  m.def(
      "paged_attention(Tensor(a!) out, Tensor query, Tensor cache, Tensor query_starts, "
      "Tensor lengths, Tensor block_table, float scale, int window, float soft_cap, "
      "Tensor? alibi_slopes, Tensor? sinks) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("write_cache", TORCH_BOX(&write_cache_op));
  m.impl("paged_attention", TORCH_BOX(&paged_attention_op));
}

}  // namespace lowbit
