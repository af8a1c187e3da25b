#include "cpu/latent.h"

#include <numeric>
#include <stdexcept>

#include "cpu/linear.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

constexpr int kWaveTokens = 96;  // Absorbed, a token of DeepSeek-V3 takes half a megabyte.
constexpr int kExpandedBlock = 128;

float* floats(const Rows& rows, int64_t row, int64_t column = 0) {
  return static_cast<float*>(rows.at(row, column));
}

Rows float_rows(Scratch& memory, int64_t rows, int64_t columns) {
  return {memory.take((rows * columns + kKeyPanel) * sizeof(float)), DType::kF32, columns};
}

Rows of_head(const Heads& heads, int64_t token, int head) {
  return {heads.at(token, head), heads.tokens.dtype, heads.tokens.stride};
}

// Some neighbouring tokens of a step, as a batch of their own.
class Part {
 public:
  Part(const Sequences& all, int64_t first, int64_t end) : first(first), tokens(end - first) {
    const int32_t* starts = all.query_starts;
    int64_t s = std::upper_bound(starts, starts + all.count, first) - starts - 1;
    table_ = all.blocks(s), table_stride_ = all.block_table_stride;
    for (; s < all.count && starts[s] < end; ++s) {
      const int64_t own_end = std::min<int64_t>(end, starts[s + 1]);
      starts_.push_back(own_end - first);
      lengths_.push_back(all.lengths[s] - (starts[s + 1] - own_end));
    }
  }

  Sequences sequences() const {
    return {std::ssize(lengths_), starts_.data(), lengths_.data(), table_, table_stride_};
  }

  // Makes each token a sequence of the slots that it has chosen.
  void keep_chosen(const LatentAttention& layer) {
    const int most = layer.most_chosen, block_size = layer.attention.cache.block_size;
    const Sequences whole = sequences();
    std::vector<int32_t> counts(tokens);
    slots_.resize(tokens * most);
    parallel_for(tokens, [&](int64_t token) {
      const int64_t s = std::ranges::upper_bound(starts_, token) - starts_.begin() - 1;
      const int32_t visible = lengths_[s] - (starts_[s + 1] - token) + 1;
      const float* chosen = floats(layer.chosen, first + token);
      counts[token] = std::min(visible, most);
      for (int i = 0; i < counts[token]; ++i) {
        if (!(chosen[i] >= 0 && double(chosen[i]) < visible)) {
          throw std::runtime_error("a token has chosen a position that it cannot see");
        }
        const int32_t at = chosen[i];
        slots_[token * most + i] = whole.blocks(s)[at / block_size] * block_size + at % block_size;
      }
    });
    starts_.resize(tokens + 1);
    std::iota(starts_.begin(), starts_.end(), 0);
    lengths_ = counts, table_ = slots_.data(), table_stride_ = most;
  }

  const int64_t first, tokens;

 private:
  std::vector<int32_t> starts_{0}, lengths_, slots_;
  const int32_t* table_;
  int64_t table_stride_;
};

// out += x @ matrix, for so many of its rows.
void add_transposed(const Rows& matrix, int64_t rows, const float* x, float* out) {
  std::vector<float> row(matrix.stride);
  for (int64_t r = 0; r < rows; ++r) {
    kernels().to_float(matrix.at(r), matrix.dtype, row.size(), row.data());
    for (size_t i = 0; i < row.size(); ++i) out[i] += x[r] * row[i];
  }
}

void adapt_query(const LatentAttention& layer, int64_t token, int head, float* absorbed) {
  const int64_t slot = layer.slots[token], first_row = head * (layer.key_size + layer.value_size);
  const Heads& queries = layer.attention.query;
  std::vector<float> query(layer.key_size), inner(layer.adapter_a.rows);
  kernels().to_float(queries.at(token, head), queries.tokens.dtype, query.size(), query.data());
  add_transposed(layer.adapter_b.from_row(slot, first_row), query.size(), query.data(),
                 inner.data());
  add_transposed(layer.adapter_a.from_row(slot, 0), inner.size(), inner.data(), absorbed);
}

void adapt_value(const LatentAttention& layer, int64_t slot, int head, const float* latent,
                 float* value) {
  const int64_t first_row = head * (layer.key_size + layer.value_size) + layer.key_size;
  std::vector<float> inner(layer.adapter_a.rows), change(layer.value_size);
  layer.adapter_a.multiply(slot, latent, inner.data());
  kernels().multiply_plain(layer.adapter_b.from_row(slot, first_row), change.size(), inner.data(),
                           change.data());
  for (size_t i = 0; i < change.size(); ++i) value[i] += change[i];
}

bool has_adapter(const LatentAttention& layer, int64_t token) {
  return !layer.slots.empty() && layer.slots[token] >= 0;
}

void attend_absorbed(const LatentAttention& layer, Part part) {
  const Attention& given = layer.attention;
  const int heads = given.heads, width = given.cache.key_size, latent = layer.latent_size();
  thread_local Scratch query_memory, result_memory;
  Attention absorbed = given;
  absorbed.query = {float_rows(query_memory, part.tokens, heads * width), width};
  absorbed.out = {float_rows(result_memory, part.tokens, heads * latent), latent};
  parallel_for(heads, [&](int64_t head) {
    const Rows from = of_head(given.query, part.first, head), to = of_head(absorbed.query, 0, head);
    project(layer.heads[head].keys, !layer.keys_are_turned, layer.quantize_activations, from,
            part.tokens, to);
    for (int64_t t = 0; t < part.tokens; ++t) {
      kernels().to_float(from.at(t, layer.key_size), from.dtype, layer.rotated_size(),
                         floats(to, t, latent));
      if (has_adapter(layer, part.first + t))
        adapt_query(layer, part.first + t, head, floats(to, t));
    }
  });
  if (layer.chosen.data) part.keep_chosen(layer);
  absorbed.sequences = part.sequences();
  absorbed.lists_slots = layer.chosen.data != nullptr;
  attend(absorbed);
  parallel_for(heads, [&](int64_t head) {
    thread_local Scratch memory;
    const Rows from = of_head(absorbed.out, 0, head), to = of_head(given.out, part.first, head);
    const Rows values = float_rows(memory, part.tokens, layer.value_size);
    project(layer.heads[head].values, false, layer.quantize_activations, from, part.tokens, values);
    for (int64_t t = 0; t < part.tokens; ++t) {
      if (has_adapter(layer, part.first + t)) {
        adapt_value(layer, layer.slots[part.first + t], head, floats(from, t), floats(values, t));
      }
      kernels().from_float(floats(values, t), layer.value_size, to.dtype, to.at(t));
    }
  });
}

// Writes one head's keys and values for a block of a sequence's tokens.
void expand_block(const LatentAttention& layer, const LatentHead& head, const Sequences& sequence,
                  int64_t first, const PagedCache& to) {
  const PagedCache& from = layer.attention.cache;
  const int count = std::min<int64_t>(kExpandedBlock, sequence.lengths[0] - first);
  thread_local Scratch memory[3];
  const Rows latents = float_rows(memory[0], count, from.key_size);
  const Rows keys = float_rows(memory[1], count, to.key_size);
  const Rows values = float_rows(memory[2], count, to.value_size);
  int64_t slots[kExpandedBlock];
  for (int i = 0; i < count; ++i) {
    const int64_t at = slots[i] = first + i;
    const char* latent =
        from.value(sequence.blocks(0)[at / from.block_size], 0, at % from.block_size);
    kernels().widen_latent(latent, from.type, from.key_size, floats(latents, i));
    std::copy_n(floats(latents, i, layer.latent_size()), layer.rotated_size(),
                floats(keys, i, layer.key_size));
  }
  project(head.keys, layer.keys_are_turned, layer.quantize_activations, latents, count, keys);
  project(head.values, false, layer.quantize_activations, latents, count, values);
  write_cache({keys, 0}, {values, 0}, slots, count, to);
}

// For tokens of one sequence. It holds one head's keys and values at a time.
void attend_expanded(const LatentAttention& layer, const Part& part) {
  const Attention& given = layer.attention;
  const Sequences sequence = part.sequences();
  const int key_size = layer.key_size + layer.rotated_size();
  const int64_t page = kExpandedBlock * (key_size + layer.value_size);
  std::vector<int32_t> table(ceil_div(sequence.lengths[0], kExpandedBlock));
  std::iota(table.begin(), table.end(), 0);
  thread_local Scratch memory;
  Attention plain = given;
  plain.heads = 1;
  plain.cache = {.pages = static_cast<char*>(float_rows(memory, table.size(), page).data),
                 .type = CacheType::kF32,
                 .block_stride = page,
                 .head_stride = 0,
                 .blocks = std::ssize(table),
                 .heads = 1,
                 .block_size = kExpandedBlock,
                 .key_size = key_size,
                 .value_size = layer.value_size,
                 .is_latent = false};
  plain.sequences = sequence;
  plain.sequences.block_table = table.data();
  for (int head = 0; head < given.heads; ++head) {
    parallel_for(table.size(), [&](int64_t block) {
      expand_block(layer, layer.heads[head], sequence, block * kExpandedBlock, plain.cache);
    });
    plain.query = {of_head(given.query, part.first, head), 0};
    plain.out = {of_head(given.out, part.first, head), 0};
    attend(plain);
  }
}

}  // namespace

void attend_to_latents(const LatentAttention& layer) {
  const Sequences& all = layer.attention.sequences;
  int64_t done = 0;
  const auto absorb_until = [&](int64_t end) {
    for (int64_t next; done < end; done = next) {
      next = std::min(end, done + kWaveTokens);
      attend_absorbed(layer, {all, done, next});
    }
  };
  const bool may_expand = layer.expanded && !layer.chosen.data && !layer.attention.window;
  for (int64_t s = 0; may_expand && s < all.count; ++s) {
    const int64_t begin = all.query_starts[s], end = all.query_starts[s + 1];
    const auto token_at = [&](int64_t position) {
      return std::clamp(end - (all.lengths[s] - position), begin, end);
    };
    const int64_t first = token_at(layer.expanded[2 * s]),
                  last = token_at(layer.expanded[2 * s + 1]);
    bool is_plain = first < last;
    for (int64_t token = first; token < last; ++token) is_plain &= !has_adapter(layer, token);
    if (!is_plain) continue;
    absorb_until(first);
    attend_expanded(layer, {all, first, last});
    done = last;
  }
  absorb_until(all.query_starts[all.count]);
}

}  // namespace lowbit
