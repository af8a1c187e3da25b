// The product for a few tokens, which has to keep up with memory. It rounds exactly as tiles.h
// does. Operands: the tokens' Int8Slabs, and integer codes packed as in layout.h. Scales are read
// where they lie. The result, before row scales, overwrites sums[token][kBlockRows]. Tile: Tokens
// by Panels panels, over all columns, in registers. Panels must divide kBlockPanels.
#pragma once

#include "cpu/simd/dots.h"
#include "cpu/simd/outlier_product.h"

namespace lowbit::LOWBIT_ISA {

// What a tile of several tokens asks for as it goes. Where tiles take turns on the same panels,
// each asks for its share of the next ones. If the first asked for all, memory would then be idle.
struct Ahead {
  int64_t offset = 0;  // From the start of the tile's own panels.
  int step = 0;        // For each chunk of columns.
  bool into_first_level = false;
};

template <class Codec, int GroupSize, int Tokens, int Panels, Prefetch Into>
class StreamingTile {
 public:
  // `x` is the first token's first slab, and `stride` the number of slabs to its next.
  __attribute__((noinline, flatten)) static void run(WeightSlab slab, int64_t columns,
                                                     const Int8Slab* x, int64_t stride, Ahead next,
                                                     float* sums) {
    Totals totals = {};
    const uint8_t* ahead[Panels];
    repeat<Panels>([&](int p) { ahead[p] = slab.groups[p] + next.offset; });
    for (int64_t left = columns; left > 0; left -= kSlabColumns, x += stride) {
      slab.columns = std::min<int64_t>(left, kSlabColumns);
      slab.prefetch_after_groups<Into>(Panels);
      if (slab.minimum_type != ScaleType::kNone) add_minimums(slab, x, totals);
      add_codes(slab, x, ahead, next, totals);
      slab.skip(1);
    }
    repeat<Tokens>([&](int t) {
      repeat<kVectors>([&](int v) { store(sums + t * kBlockRows + v * kLanes, totals[t][v]); });
    });
  }

 private:
  static constexpr int kVectors = Panels * kPanelVectors;
  static constexpr bool kIsHalfChunk = GroupSize == kMinGroupSize;
  static constexpr int kQuads = kQuadsPerChunk / (kIsHalfChunk ? 2 : 1);
  using Sum = DotSum<Codec::kValueBits, kQuads>;
  using Vectors = Floats[kVectors];
  using Totals = Vectors[Tokens];

  static LOWBIT_INLINE void load_outer(const WeightSlab& slab, int level, ScaleType inner_type,
                                       Vectors& outer) {
    repeat<kVectors>([&](int v) {
      outer[v] =
          is_inner(inner_type) ? slab.outer(level, slab.panel_of(v), slab.lane_of(v)) : Floats{};
    });
  }

  // Calls use(v, factors) for each vector.
  template <class Use>
  static LOWBIT_INLINE void for_each_factor(const WeightSlab& slab, int offset, ScaleType stored,
                                            const Vectors& outer, const Use& use) {
    Vectors factors;
    with_common_type(stored, [&](ScaleType type) {
      repeat<kVectors>([&](int v) {
        const uint8_t* group = slab.groups[slab.panel_of(v)] + offset;
        factors[v] = load_factors(group, type, slab.lane_of(v), outer[v]);
      });
    });
    repeat<kVectors>([&](int v) { use(v, factors[v]); });
  }

  static LOWBIT_INLINE void add_minimums(const WeightSlab& slab, const Int8Slab* x,
                                         Totals& totals) {
    Vectors outer;
    load_outer(slab, 1, slab.minimum_type, outer);
    for (int index = 0; index * GroupSize < slab.columns; ++index) {
      const int offset = slab.minimums_offset(index);
      for_each_factor(slab, offset, slab.minimum_type, outer, [&](int v, Floats minimums) {
        repeat<Tokens>(
            [&](int t) { totals[t][v] = fma(minimums, splat(x[t].sums[index]), totals[t][v]); });
      });
    }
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
                                      Totals& totals) {
    Vectors outer;
    load_outer(slab, 0, slab.scale_type, outer);
    constexpr int kStep = std::max(GroupSize, kChunkColumns);
    for (int column = 0, index = 0; column < slab.columns; column += kStep) {
      for (int chunk = 0; Tokens > 1 && chunk < kStep / kChunkColumns; ++chunk) {
        next.into_first_level ? ask_for<Prefetch::kFirstLevel>(ahead, next.step)
                              : ask_for<Prefetch::kSecondLevel>(ahead, next.step);
      }
      add_group<0>(slab, x, index++, column, outer, totals);
      if constexpr (kIsHalfChunk) add_group<kQuads>(slab, x, index++, column, outer, totals);
    }
    repeat<Tokens>([&](int t) {
      for (int i = 0; i < x[t].outliers.count; ++i) {
        const Outlier<Codec> outlier(slab, x[t].outliers, i);
        const int offset = outlier.group * slab.group_bytes;
        for_each_factor(slab, offset, slab.scale_type, outer, [&](int v, Floats scales) {
          totals[t][v] = outlier.add(v, scales, totals[t][v]);
        });
      }
    });
  }

  template <int FirstQuad>
  static LOWBIT_INLINE void add_group(const WeightSlab& slab, const Int8Slab* x, int index,
                                      int column, const Vectors& outer, Totals& totals) {
    const int end = std::min(slab.columns, column + GroupSize);
    Sum dots[Tokens][kVectors];
    start_dots(dots, slab, 0, index, x);
    do {
      add_chunk<Codec, FirstQuad, kQuads, Into>(dots, slab, 0, column, x);
      column += kChunkColumns;
    } while (GroupSize > kChunkColumns && column < end);
    const int offset = index * slab.group_bytes;
    for_each_factor(slab, offset, slab.scale_type, outer, [&](int v, Floats scales) {
      repeat<Tokens>([&](int t) {
        const Floats factors = scales * x[t].scales[index];
        totals[t][v] = fma(to_floats(dots[t][v].total), factors, totals[t][v]);
      });
    });
  }
};

template <class Codec, int GroupSize>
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
        StreamingTile<Codec, GroupSize, more + 1, kPanels, Prefetch::kNone>::run(
            slab, layout.columns, x + token, activations.tokens, ahead, own_sums);
      });
    }
  }
}

// Returns false if it has no tile. Each takes seconds to compile, so only common schemes have one.
template <class Codec>
bool multiply_few_tokens(const PackedWeight& weight, const Activations& activations,
                         const ProductBlock& block, float* sums) {
  constexpr int kBits = Codec::kColumnBytes * 8 / kPanelRows;
  constexpr int kUsual = kBits == 2 || kBits == 3 || kBits == 6 ? 16 : 32;
  constexpr bool kIsPlain = kBits == Codec::kValueBits && (kBits == 4 || kBits == 8);
  const int size = weight.layout.group_size;
  const bool unpacks = kBits < 8 && block.tokens >= kInt8UnpackFromTokens;
  if (block.tokens < 2 || block.tokens > kStreamingTokens || unpacks) return false;
  if constexpr (kStreamingTileTokens > 0 && kBits != 7) {
    if (size == kUsual) return stream_tokens<Codec, kUsual>(weight, activations, block, sums), true;
  }
  if constexpr (kStreamingTileTokens > 0 && kIsPlain) {
    if (size == 128) return stream_tokens<Codec, 128>(weight, activations, block, sums), true;
  }
  return false;
}

template <class Codec, int GroupSize, int Panels, Prefetch Into>
void stream_one_token(const PackedWeight& weight, const Activations& activations,
                      const ProductBlock& block, float* sums) {
  for (int panel = 0; panel < block.panels; panel += Panels) {
    StreamingTile<Codec, GroupSize, 1, Panels, Into>::run(
        {weight, block, panel}, weight.layout.columns,
        static_cast<const Int8Slab*>(activations.slabs), 1, {}, sums + panel * kPanelRows);
  }
}

// Neighbouring panels make one stream if they are read in turn. Others are read side by side.
template <class Codec>
void multiply_one_token(const PackedWeight& weight, const Activations& x, const ProductBlock& block,
                        float* sums) {
  constexpr Prefetch kSideBySide = kOneTokenPrefetches ? Prefetch::kSecondLevel : Prefetch::kNone;
  with_group_size(weight.layout.group_size, [&](auto size) {
    if (block.panel_stride == 1) {
      stream_one_token<Codec, size, 1, Prefetch::kFirstLevel>(weight, x, block, sums);
    } else {
      stream_one_token<Codec, size, kOneTokenPanels, kSideBySide>(weight, x, block, sums);
    }
  });
}

}  // namespace lowbit::LOWBIT_ISA
