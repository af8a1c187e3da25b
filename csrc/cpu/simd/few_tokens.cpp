// The product for a few tokens, which has to keep up with memory. It rounds exactly as tiles.h
// does. Operands: the tokens' Int8Slabs, and integer codes packed as in layout.h. Scales are read
// where they lie. The result, before row scales, is added to sums[token][kBlockRows]. Tile: Tokens
// by Panels panels, over a slab, in registers. Panels must divide kBlockPanels.
#include "cpu/simd/dots.h"
#include "cpu/simd/outlier_product.h"
#include "cpu/simd/parts.h"
#include "cpu/simd/spans.h"

namespace lowbit::LOWBIT_ISA {
namespace {

// What a tile of several tokens asks for as it goes. Where tiles take turns on the same panels,
// each asks for its share of the next ones. If the first asked for all, memory would then be idle.
struct Ahead {
  int64_t offset = 0;  // From the start of the tile's own panels.
  int step = 0;        // For each chunk of columns.
  bool into_first_level = false;
};

// The scales or minimums of a tile's panels, read where they lie.
template <int Vectors>
class Factors {
 public:
  LOWBIT_INLINE Factors(const WeightSlab& slab, int level, ScaleType type) : type_(type) {
    repeat<Vectors>([&](int v) {
      outer_[v] = is_inner(type) ? slab.outer(level, slab.panel_of(v), slab.lane_of(v)) : Floats{};
    });
  }

  // Calls use(v, factors) for each vector.
  template <class Use>
  LOWBIT_INLINE void for_each(const WeightSlab& slab, int offset, const Use& use) const {
    Floats factors[Vectors];
    with_common_type(type_, [&](ScaleType type) {
      repeat<Vectors>([&](int v) {
        const uint8_t* group = slab.groups[slab.panel_of(v)] + offset;
        factors[v] = load_factors(group, type, slab.lane_of(v), outer_[v]);
      });
    });
    repeat<Vectors>([&](int v) { use(v, factors[v]); });
  }

  // The same for SpanTotals::add, beside integer scales.
  template <class Use>
  LOWBIT_INLINE void for_each_inner(const WeightSlab& slab, int offset, const Use& use) const {
    Ints levels[Vectors];
    const auto read = [&](ScaleType type) {
      repeat<Vectors>([&](int v) {
        levels[v] = load_inner(slab.groups[slab.panel_of(v)] + offset, type, slab.lane_of(v));
      });
    };
    type_ == ScaleType::kI8 ? read(ScaleType::kI8) : read(type_);
    repeat<Vectors>([&](int v) { use(v, levels[v] & 0xFFFF); });
  }

  const Floats* outer() const { return outer_; }

 private:
  const ScaleType type_;
  Floats outer_[Vectors];
};

template <int Tokens, int Vectors>
LOWBIT_INLINE void load_totals(const float* sums, Floats (&totals)[Tokens][Vectors]) {
  repeat<Tokens>([&](int t) {
    repeat<Vectors>(
        [&](int v) { totals[t][v] = load<Floats>(sums + t * kBlockRows + v * kLanes); });
  });
}

template <int Tokens, int Vectors>
LOWBIT_INLINE void store_totals(float* sums, const Floats (&totals)[Tokens][Vectors]) {
  repeat<Tokens>([&](int t) {
    repeat<Vectors>([&](int v) { store(sums + t * kBlockRows + v * kLanes, totals[t][v]); });
  });
}

// This and the next are not inlined, so that many tiles share one copy of each.
template <int Tokens, int Vectors>
__attribute__((noinline, flatten)) void stream_minimums(const WeightSlab& slab, const Int8Slab* x,
                                                        float* sums) {
  const Factors<Vectors> minimums(slab, 1, slab.minimum_type);
  if (slab.has_integer_scales) {
    SpanTotals<Tokens, Vectors, true> totals;
    for (int index = 0, groups = slab.group_count(); index < groups; ++index) {
      minimums.for_each_inner(slab, slab.minimums_offset(index), [&](int v, Ints levels) {
        repeat<Tokens>([&](int t) { totals.add(t, v, splat(x[t].code_sums[index]), levels); });
      });
    }
    return totals.add_to(sums, x, 0, minimums.outer());
  }
  Floats totals[Tokens][Vectors];
  load_totals(sums, totals);
  for (int index = 0, groups = slab.group_count(); index < groups; ++index) {
    minimums.for_each(slab, slab.minimums_offset(index), [&](int v, Floats factors) {
      repeat<Tokens>(
          [&](int t) { totals[t][v] = fma(factors, splat(x[t].sums[index]), totals[t][v]); });
    });
  }
  store_totals(sums, totals);
}

template <class Codec, int Vectors>
__attribute__((noinline, flatten)) void stream_outliers(const WeightSlab& slab, const Int8Slab& x,
                                                        float* sums) {
  const Factors<Vectors> scales(slab, 0, slab.scale_type);
  Floats totals[1][Vectors];
  load_totals(sums, totals);
  for (int i = 0; i < x.outlier_count; ++i) {
    const Outlier<Codec> outlier(slab, x.outliers, i);
    scales.for_each(slab, outlier.group * slab.group_bytes, [&](int v, Floats factors) {
      const Floats minimums =
          slab.has_integer_minimums()
              ? minimums_at(slab, outlier.group, slab.panel_of(v), slab.lane_of(v))
              : Floats{};
      totals[0][v] = outlier.add(v, factors, minimums, totals[0][v]);
    });
  }
  store_totals(sums, totals);
}

constexpr int kAnyWholeChunks =
    0;  // As a GroupSize: that of the weight, if it is at least a chunk.

template <class Codec, int GroupSize, bool IntegerScales, int Tokens, int Panels, Prefetch Into>
class StreamingTile {
 public:
  // `x` is the first token's first slab, and `stride` the number of slabs to its next.
  __attribute__((noinline, flatten)) static void run(WeightSlab slab, int64_t columns,
                                                     const Int8Slab* x, int64_t stride, Ahead next,
                                                     float* sums) {
    const uint8_t* ahead[Panels];
    repeat<Panels>([&](int p) { ahead[p] = slab.groups[p] + next.offset; });
    for (int64_t left = columns; left > 0; left -= kSlabColumns, x += stride) {
      slab.columns = std::min<int64_t>(left, kSlabColumns);
      slab.prefetch_after_groups<Into>(Panels);
      if (slab.minimum_type != ScaleType::kNone) stream_minimums<Tokens, kVectors>(slab, x, sums);
      add_codes(slab, x, ahead, next, sums);
      _Pragma("GCC unroll 1") for (int t = 0; t < Tokens; ++t) {
        if (x[t].outlier_count == 0) continue;
        stream_outliers<Codec, kVectors>(slab, x[t], sums + t * kBlockRows);
      }
      slab.skip(1);
    }
  }

 private:
  static constexpr int kVectors = Panels * kPanelVectors;
  static constexpr bool kIsHalfChunk = GroupSize == kMinGroupSize;
  static constexpr int kQuads = kQuadsPerChunk / (kIsHalfChunk ? 2 : 1);
  using Sum = DotSum<Codec::kValueBits, kQuads>;
  using Totals = SpanTotals<Tokens, kVectors, IntegerScales>;

  static LOWBIT_INLINE int group_size(const WeightSlab& slab) {
    return GroupSize == kAnyWholeChunks ? slab.group_size : GroupSize;
  }

  template <Prefetch Level>
  static LOWBIT_INLINE void ask_for(const uint8_t* (&ahead)[Panels], int step) {
    LOWBIT_UNROLL for (int p = 0; p < Panels; ++p) {
      LOWBIT_UNROLL for (int byte = 0; byte <= Codec::kChunkBytes; byte += kLineBytes) {
        __builtin_prefetch(ahead[p] + byte, 0, int(Level));
      }
      ahead[p] += step;
    }
  }

  static LOWBIT_INLINE void add_codes(const WeightSlab& slab, const Int8Slab* x,
                                      const uint8_t* (&ahead)[Panels], const Ahead& next,
                                      float* sums) {
    const Factors<kVectors> scales(slab, 0, slab.scale_type);
    const int step = std::max(group_size(slab), kChunkColumns);
    for (int column = 0, index = 0; column < slab.columns;) {
      const int start = column, stop = std::min(slab.columns, column + Totals::kColumns);
      Totals totals;
      do {
        for (int chunk = 0; Tokens > 1 && chunk < step / kChunkColumns; ++chunk) {
          next.into_first_level ? ask_for<Prefetch::kFirstLevel>(ahead, next.step)
                                : ask_for<Prefetch::kSecondLevel>(ahead, next.step);
        }
        add_group<0>(slab, x, index++, column, scales, totals);
        if constexpr (kIsHalfChunk) add_group<kQuads>(slab, x, index++, column, scales, totals);
        column += step;
      } while (step < Totals::kColumns && column < stop);
      totals.add_to(sums, x, start, scales.outer());
    }
  }

  template <int FirstQuad>
  static LOWBIT_INLINE void add_group(const WeightSlab& slab, const Int8Slab* x, int index,
                                      int column, const Factors<kVectors>& scales, Totals& totals) {
    const int end = std::min(slab.columns, column + group_size(slab));
    Sum dots[Tokens][kVectors];
    start_dots(dots, slab, 0, index, x);
    do {
      add_chunk<Codec, FirstQuad, kQuads, Into>(dots, slab, 0, column, x);
      column += kChunkColumns;
    } while (group_size(slab) > kChunkColumns && column < end);
    const auto add = [&](int v, auto of_rows) {
      repeat<Tokens>([&](int t) { totals.add(t, v, dots[t][v].total, of_rows); });
    };
    if constexpr (IntegerScales) {
      scales.for_each_inner(slab, index * slab.group_bytes, add);
    } else {
      scales.for_each(slab, index * slab.group_bytes, add);
    }
  }
};

template <class Codec, int GroupSize, bool IntegerScales>
void stream_tokens(const PackedWeight& weight, const Activations& activations,
                   const ProductBlock& block, float* sums) {
  constexpr int kPanels = int8_tile_panels(kInt8TileTokens), kDistance = 6144;
  const Layout& layout = weight.layout;
  const auto* x = static_cast<const Int8Slab*>(activations.slabs) + block.first_token;
  const int tiles = ceil_div(block.tokens, kStreamingTileTokens);
  const int step = ceil_div(layout.slab_bytes() * kChunkColumns / kSlabColumns, tiles);
  const int64_t bytes = layout.panel_bytes();
  // The cache that one token uses. On a Zen 4, the first level would cost a third of the bandwidth.
  const bool into_first_level = !kOneTokenPrefetches || reads_one_stream();
  for (int panel = 0; panel < block.panels; panel += kPanels) {
    const WeightSlab slab(weight, block, panel);
    // After the block's last panels comes the next block, whose panels follow this one's first.
    const int64_t next = panel + kPanels < block.panels ? kPanels * block.panel_stride
                                                        : 1 - panel * block.panel_stride;
    for (int tile = 0, token = 0, count; tile < tiles; ++tile, token += count) {
      count = ceil_div(block.tokens - token, tiles - tile);
      const int64_t offset = tiles == 1 ? kDistance : bytes * next + bytes * tile / tiles;
      const Ahead ahead{offset, step, into_first_level};
      float* own_sums = sums + token * kBlockRows + panel * kPanelRows;
      with_constant<kStreamingTileTokens - 1>(count - 1, [&](auto more) {
        StreamingTile<Codec, GroupSize, IntegerScales, more + 1, kPanels, Prefetch::kNone>::run(
            slab, layout.columns, x + token, activations.tokens, ahead, own_sums);
      });
    }
  }
}

template <class Codec, int GroupSize, bool IntegerScales, int Panels, Prefetch Into>
void stream_one_token(const PackedWeight& weight, const Activations& activations,
                      const ProductBlock& block, float* sums) {
  for (int panel = 0; panel < block.panels; panel += Panels) {
    StreamingTile<Codec, GroupSize, IntegerScales, 1, Panels, Into>::run(
        {weight, block, panel}, weight.layout.columns,
        static_cast<const Int8Slab*>(activations.slabs), 1, {}, sums + panel * kPanelRows);
  }
}

// Neighbouring panels make one stream if they are read in turn. Others are read side by side.
template <class Codec, int GroupSize, bool IntegerScales>
void multiply_one_token(const PackedWeight& weight, const Activations& x, const ProductBlock& block,
                        float* sums) {
  constexpr Prefetch kSideBySide = kOneTokenPrefetches ? Prefetch::kSecondLevel : Prefetch::kNone;
  if (block.panel_stride == 1) {
    stream_one_token<Codec, GroupSize, IntegerScales, 1, Prefetch::kFirstLevel>(weight, x, block,
                                                                                sums);
  } else {
    stream_one_token<Codec, GroupSize, IntegerScales, kOneTokenPanels, kSideBySide>(weight, x,
                                                                                    block, sums);
  }
}

// Each tile takes a while to compile, so only the schemes that published models use have one.
template <class Codec, int GroupSize, bool IntegerScales>
bool stream(const PackedWeight& weight, const Activations& x, const ProductBlock& block,
            float* sums) {
  constexpr int kBits = Codec::kColumnBytes * 8 / kPanelRows;
  constexpr bool kIsHalfChunk = GroupSize == kMinGroupSize;
  constexpr int kGgufSize = kBits == 2 || kBits == 3 || kBits == 6 ? 16 : 32;
  constexpr bool kIsOfGguf = GroupSize == kGgufSize && (IntegerScales || !kIsHalfChunk);
  constexpr bool kIsUsualWidth = !Codec::kHasTable && (kBits == 4 || kBits == 8);
  constexpr bool kIsCommon = kIsOfGguf || (GroupSize == 128 && kIsUsualWidth);
  if (x.tokens == 1) {
    if constexpr (kIsCommon || (kIsHalfChunk && Codec::kHasTable)) {
      multiply_one_token<Codec, GroupSize, IntegerScales>(weight, x, block, sums);
      return true;
    } else if constexpr (!kIsHalfChunk && !Codec::kHasTable && !IntegerScales) {
      multiply_one_token<Codec, kAnyWholeChunks, false>(weight, x, block, sums);
      return true;
    }
  }
  if constexpr (kIsCommon && kStreamingTileTokens > 0) {
    const bool unpacks = kBits < 8 && block.tokens >= kInt8UnpackFromTokens;
    if (block.tokens < 2 || block.tokens > kStreamingTokens || unpacks) return false;
    stream_tokens<Codec, GroupSize, IntegerScales>(weight, x, block, sums);
    return true;
  }
  return false;
}

}  // namespace

bool stream_int8(const PackedWeight& weight, const Activations& activations,
                 const ProductBlock& block, float* sums) {
  if (weight.layout.codebook.entries) return false;
  bool has_streamed = false;
  with_codec(weight.layout, [&]<class Codec>(Codec) {
    if constexpr (Codec::kInteger && kOneTokenPanels > 0 &&
                  !std::is_same_v<Codec, IntegerCodec<7>>) {
      with_group_size(weight.layout.group_size, [&](auto size) {
        constexpr bool kMayBeIntegers = Codec::kMayHaveIntegerScales && size <= kChunkColumns;
        has_streamed = weight.layout.has_integer_scales()
                           ? stream<Codec, size, kMayBeIntegers>(weight, activations, block, sums)
                           : stream<Codec, size, false>(weight, activations, block, sums);
      });
    }
  });
  return has_streamed;
}

}  // namespace lowbit::LOWBIT_ISA
