// Joins one row's softmax sums over segments of keys. A segment that the row cannot see has no
// weight, and changes no bit.
#pragma once

#include <limits>

#include "cpu/attention.h"
#include "cpu/simd/codecs.h"

namespace lowbit::LOWBIT_ISA {

constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// What turns weights that are relative to one largest score into those relative to a larger one.
inline float rescaling(float from, float to) {
  return from == to ? 1.0f : exp(splat(from - to))[0];
}

// Query row `index` of a tile.
struct QueryRow {
  int64_t token;
  int head;

  static QueryRow of(const Attention& a, const AttentionTile& tile, int index) {
    const int64_t number = tile.first_row + index;
    return {a.sequences.query_starts[tile.sequence] + number / a.group(),
            int(tile.cache_head * a.group() + number % a.group())};
  }
};

// Some columns of a row. `sums` is the caller's memory, with room for whole vectors.
struct MergedRow {
  QueryRow query;
  float* sums;
  int first_column, columns;
  float peak = kNoPeak, total = 0;

  void start(const Attention& attention) {
    std::fill_n(sums, round_up(columns, kLanes), 0.0f);
    if (attention.sinks && attention.sinks[query.head] > peak) {
      peak = attention.sinks[query.head];  // A sink is one more key, whose value is zero.
      total = 1;
    }
  }

  void add(const float* segment_sums, float segment_peak, float segment_total) {
    const float larger = std::max(peak, segment_peak);
    const float old_share = rescaling(peak, larger), new_share = rescaling(segment_peak, larger);
    for (int i = 0; i < columns; i += kLanes) {
      const Floats added = load<Floats>(segment_sums + first_column + i) * new_share;
      store(sums + i, fma(load<Floats>(sums + i), splat(old_share), added));
    }
    total = total * old_share + segment_total * new_share;
    peak = larger;
  }

  void finish(const Attention& attention) {
    const bool is_small = attention.cache.type == CacheType::kE4M3 && !attention.cache.is_latent;
    const float inverse = (is_small ? kE4M3Unit : 1) / total;
    for (int i = 0; i < columns; i += kLanes) store(sums + i, load<Floats>(sums + i) * inverse);
    const Heads& out = attention.out;
    void* to = out.tokens.at(query.token, query.head * out.head_stride + first_column);
    from_float(sums, columns, out.tokens.dtype, to);
  }
};

inline void merge_segments(const Attention& attention, const AttentionTile& tile, int row,
                           int column) {
  alignas(kLineBytes) float sums[kMergeColumns];
  const int columns = std::min(kMergeColumns, attention.cache.value_size - column);
  MergedRow merged{QueryRow::of(attention, tile, row), sums, column, columns};
  merged.start(attention);
  const int floats = attention.partial_floats();
  for (int64_t segment = 0; segment < tile.segments; ++segment) {
    const float* partial = tile.partials + (segment * tile.rows + row) * floats;
    merged.add(partial, partial[floats - 2], partial[floats - 1]);
  }
  merged.finish(attention);
}

}  // namespace lowbit::LOWBIT_ISA
