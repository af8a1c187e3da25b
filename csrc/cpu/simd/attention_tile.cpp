// Attention with a running softmax. Operands: float queries, and pages as write_cache fills them.
// Tile: up to kMaxTileRows queries of one cached head, by kSpan keys at a time. kKeyPanel must
// divide the block size, and a head may have any size up to kMaxHeadSize.
//
// Keys are taken in spans that start at fixed positions, and a masked key adds exactly nothing,
// so a row's result does not depend on the rows beside it or on how its prompt was chunked.
#include <limits>

#include "cpu/simd/attention_merge.h"
#include "cpu/simd/latents.h"
#include "cpu/simd/parts.h"

namespace lowbit::LOWBIT_ISA {

// A latent cache of any type is read as kF32, from panels that are widened a span at a time.
template <CacheType Type>
class AttentionKernel {
 public:
  AttentionKernel(const Attention& attention, const AttentionTile& tile)
      : attention_(attention),
        cache_(attention.cache),
        tile_(tile),
        value_stride_(cache_.is_latent ? LatentPanel::stride(cache_) : cache_.value_size),
        output_stride_(round_up(cache_.value_size, kLanes)) {}

  void run() {
    for (int row = 0; row < tile_.rows; ++row) start_row(row);
    int32_t begin = rows_[0].first_visible, end = 0;
    for (int row = 0; row < tile_.rows; ++row) end = std::max(end, rows_[row].last_visible + 1);
    const int32_t first = tile_.partials ? tile_.first_segment : begin / kSegmentKeys;
    const int32_t count = tile_.partials ? tile_.segments : ceil_div(end, kSegmentKeys) - first;
    for (int32_t segment = 0; segment < count; ++segment) {
      const int32_t key = (first + segment) * kSegmentKeys;
      sum_segment(std::max(begin, key), std::min(end, key + kSegmentKeys), end);
      for (int row = 0; row < tile_.rows; ++row) hand_over(row, segment);
    }
    for (int row = 0; row < tile_.rows && !tile_.partials; ++row) merged_[row].finish(attention_);
  }

 private:
  static constexpr float kUnit = Type == CacheType::kE4M3 ? kE4M3Unit : 1;
  static constexpr int kSpanPanels = 4;
  static constexpr int kSpan = kSpanPanels * kKeyPanel;
  static_assert(kSegmentKeys % kSpan == 0);
  static constexpr int kBytes = size_of(Type);
  static constexpr float kMasked = -std::numeric_limits<float>::infinity();

  struct Row {
    Floats totals;  // Of the weights, lane by lane.
    float peak;     // The largest score so far.
    float rescale;  // What the last span did to the earlier weights.
    int head;
    int32_t position;
    int32_t first_visible, last_visible;
  };

  void start_row(int index) {
    const Attention& a = attention_;
    const QueryRow query = QueryRow::of(a, tile_, index);
    Row& row = rows_[index];
    row.head = query.head;
    row.position = a.sequences.lengths[tile_.sequence] -
                   (a.sequences.query_starts[tile_.sequence + 1] - query.token);
    row.first_visible = a.window ? std::max<int64_t>(0, row.position + 1 - a.window) : 0;
    row.last_visible = a.last_visible ? a.last_visible[query.token] : row.position;
    to_float(a.query.at(query.token, query.head), a.query.tokens.dtype, cache_.key_size,
             queries_ + index * cache_.key_size);
    merged_[index] = {query, merged_sums_ + index * output_stride_, 0, cache_.value_size};
    merged_[index].start(a);
  }

  // Over the keys in [begin, end). The sequence has keys up to `last_end`.
  void sum_segment(int32_t begin, int32_t end, int32_t last_end) {
    for (int row = 0; row < tile_.rows; ++row)
      rows_[row].peak = kNoPeak, rows_[row].totals = Floats{};
    std::fill_n(outputs_, tile_.rows * output_stride_, 0.0f);
    for (int32_t span = begin / kSpan * kSpan; begin < end && span < end; span += kSpan) {
      begin_ = std::max(begin - span, 0), end_ = std::min(end - span, kSpan);
      if (Type == CacheType::kF32 && cache_.is_latent) {
        widen_span(span, last_end);
      } else {
        locate_span(span);
        locate_next_span(span + kSpan, last_end);
      }
      for (int row = 0; row < tile_.rows; row += kFloatTileTokens) {
        const int count = std::min(kFloatTileTokens, tile_.rows - row);
        with_constant<kFloatTileTokens>(count, [&](auto rows) {
          score<rows>(row);
          for (int r = 0; r < rows; ++r) weigh(rows_[row + r], span, weights_[r]);
          mix<rows>(row);
        });
      }
    }
  }

  void hand_over(int index, int64_t segment) {
    const float* sums = outputs_ + index * output_stride_;
    const float peak = rows_[index].peak, total = sum_lanes(rows_[index].totals);
    if (!tile_.partials) return merged_[index].add(sums, peak, total);
    const int floats = attention_.partial_floats();
    float* partial = tile_.partials + (segment * tile_.rows + index) * floats;
    std::copy_n(sums, output_stride_, partial);
    partial[floats - 2] = peak;
    partial[floats - 1] = total;
  }

  // Panels outside [begin_, end_) may have no block, so they point at a neighbour and are masked.
  void locate_span(int32_t span) {
    const int32_t* blocks = attention_.sequences.blocks(tile_.sequence);
    for (int p = 0; p < kSpanPanels; ++p) {
      const int32_t first =
          span + std::clamp(p, begin_ / kKeyPanel, (end_ - 1) / kKeyPanel) * kKeyPanel;
      const int32_t block = blocks[first / cache_.block_size];
      values_[p] = cache_.value(block, tile_.cache_head, first % cache_.block_size);
      keys_[p] = cache_.key(block, tile_.cache_head, first % cache_.block_size);
    }
  }

  // Pages are too short and too scattered for the hardware to prefetch them.
  void locate_next_span(int32_t span, int32_t end) {
    const int32_t* blocks = attention_.sequences.blocks(tile_.sequence);
    for (int p = 0; p < kSpanPanels; ++p) {
      const int32_t first = std::min(span + p * kKeyPanel, (end - 1) / kKeyPanel * kKeyPanel);
      const int32_t block = blocks[first / cache_.block_size], offset = first % cache_.block_size;
      next_values_[p] = cache_.value(block, tile_.cache_head, offset);
      next_keys_[p] = cache_.key(block, tile_.cache_head, offset);
    }
  }

  // Loads from this span, and asks for the same place in the next one.
  static LOWBIT_INLINE Floats read(const char* from, const char* next, int element, int vector) {
    if (vector * kLanes * kBytes % kLineBytes == 0)
      __builtin_prefetch(next + element * kBytes, 0, 2);
    return load_cached<Type>(from + element * kBytes);
  }

  void widen_span(int32_t span, int32_t last_end) {
    const int32_t* table = attention_.sequences.blocks(tile_.sequence);
    const int size = cache_.block_size;
    const auto latent_at = [&](int32_t key) {
      const int32_t block = attention_.lists_slots ? table[key] / size : table[key / size];
      return cache_.value(block, tile_.cache_head,
                          (attention_.lists_slots ? table[key] : key) % size);
    };
    for (int p = 0; p < kSpanPanels; ++p) {
      const int own = std::clamp(p, begin_ / kKeyPanel, (end_ - 1) / kKeyPanel);
      if (own == p) {
        latents_[p].fill(cache_, latent_at, span + p * kKeyPanel, span + begin_, span + end_,
                         last_end);
      }
      next_keys_[p] = keys_[p] = reinterpret_cast<const char*>(latents_[own].keys);
      next_values_[p] = values_[p] = reinterpret_cast<const char*>(latents_[own].values);
    }
  }

  template <int Rows>
  void score(int first_row) {
    constexpr int kPanels = float_tile_panels(Rows), kVectors = kPanels * kPanelVectors;
    for (int panel = 0; panel < kSpanPanels; panel += kPanels) {
      Floats sums[Rows][kVectors] = {};
      if (panel * kKeyPanel < end_) {
        accumulate(sums, queries_ + first_row * cache_.key_size, cache_.key_size, cache_.key_size,
                   [&](int k, int v) {
                     const int p = panel + v / kPanelVectors, part = v % kPanelVectors;
                     return read(keys_[p], next_keys_[p], k * kKeyPanel + part * kLanes, part);
                   });
      }
      LOWBIT_UNROLL for (int r = 0; r < Rows; ++r) {
        LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
          store(weights_[r] + panel * kKeyPanel + v * kLanes, sums[r][v]);
        }
      }
    }
  }

  // In the units of a dot product, so that `weigh` costs other models nothing more.
  void add_distance_biases(const Row& row, int32_t span, float* products) const {
    const int32_t reach = attention_.bias_reach;
    const float* middle = attention_.distance_biases + row.head * (2 * int64_t{reach} + 1) + reach;
    const float unit = 1 / (attention_.scale * kUnit);
    for (int key = 0; key < kSpan; ++key) {
      products[key] += unit * middle[std::clamp(span + key - row.position, -reach, reach)];
    }
  }

  // Turns a row's dot products into softmax weights, relative to its largest score so far.
  void weigh(Row& row, int32_t span, float* weights) const {
    const Attention& a = attention_;
    if (a.distance_biases) add_distance_biases(row, span, weights);
    Floats scores[kSpan / kLanes];
    Floats peaks = splat(row.peak);
    LOWBIT_UNROLL for (int v = 0; v < kSpan / kLanes; ++v) {
      const Ints positions = lane_numbers() + (span + v * kLanes);
      Floats score = load<Floats>(weights + v * kLanes) * (a.scale * kUnit);
      if (a.soft_cap != 0.0f) score = a.soft_cap * tanh(score / a.soft_cap);
      if (a.alibi_slopes) score += a.alibi_slopes[row.head] * to_floats(positions - row.position);
      score = positions <= row.last_visible ? score : splat(kMasked);
      scores[v] = positions >= row.first_visible ? score : splat(kMasked);
      peaks = max(scores[v], peaks);
    }
    const float peak = max_lane(peaks);
    row.rescale = rescaling(row.peak, peak);
    row.peak = peak;
    row.totals *= row.rescale;
    LOWBIT_UNROLL for (int v = 0; v < kSpan / kLanes; ++v) {
      const Floats weight = exp(scores[v] - peak);
      store(weights + v * kLanes, weight);
      row.totals += weight;
    }
  }

  template <int Rows>
  void mix(int first_row) {
    constexpr int kVectors = float_tile_panels(Rows) * kPanelVectors;
    int column = 0;
    for (; column + kVectors * kLanes <= output_stride_; column += kVectors * kLanes) {
      mix_columns<Rows, kVectors>(first_row, column);
    }
    for (; column < output_stride_; column += kLanes) mix_columns<Rows, 1>(first_row, column);
  }

  // Reads no value outside [begin_, end_): an unwritten NaN would survive a weight of zero.
  template <int Rows, int Vectors>
  void mix_columns(int first_row, int column) {
    float* outputs = outputs_ + first_row * output_stride_ + column;
    const int size = value_stride_;
    Floats sums[Rows][Vectors];
    LOWBIT_UNROLL for (int r = 0; r < Rows; ++r) {
      LOWBIT_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] =
            load<Floats>(outputs + r * output_stride_ + v * kLanes) * rows_[first_row + r].rescale;
      }
    }
    for (int key = begin_, count; key < end_; key += count) {
      count = std::min(end_ - key, kKeyPanel - key % kKeyPanel);
      const int offset = (key % kKeyPanel * size + column) * kBytes;
      const char* values = values_[key / kKeyPanel] + offset;
      const char* next = next_values_[key / kKeyPanel] + offset;
      accumulate(sums, weights_[0] + key, kSpan, count,
                 [&](int k, int v) { return read(values, next, k * size + v * kLanes, v); });
    }
    LOWBIT_UNROLL for (int r = 0; r < Rows; ++r) {
      LOWBIT_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(outputs + r * output_stride_ + v * kLanes, sums[r][v]);
      }
    }
  }

  const Attention& attention_;
  const PagedCache& cache_;
  const AttentionTile tile_;
  const int value_stride_, output_stride_;
  int begin_, end_;  // The keys of this span that any row of the tile sees.
  const char* keys_[kSpanPanels];
  const char* values_[kSpanPanels];
  const char* next_keys_[kSpanPanels];
  const char* next_values_[kSpanPanels];
  Row rows_[kMaxTileRows];
  MergedRow merged_[kMaxTileRows];
  LatentPanel latents_[kSpanPanels];
  alignas(kLineBytes) float weights_[kFloatTileTokens][kSpan];
  alignas(kLineBytes) float queries_[kMaxTileRows * kMaxHeadSize];
  alignas(kLineBytes) float outputs_[kMaxTileRows * kMaxHeadSize];
  alignas(kLineBytes) float merged_sums_[kMaxTileRows * kMaxHeadSize];
};

void attend(const Attention& attention, const AttentionTile& tile) {
  with_cache_type(attention.cache.is_latent ? CacheType::kF32 : attention.cache.type,
                  [&](auto type) { AttentionKernel<type>(attention, tile).run(); });
}

}  // namespace lowbit::LOWBIT_ISA
