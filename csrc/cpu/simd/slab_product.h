// One block of a product. A few tokens each read the packed codes; many share a slab that is
// unpacked once into the cache. A Product gives `run` for the first, and `run_unpacked`.
#pragma once

#include "cpu/simd/outlier_product.h"
#include "cpu/simd/parts.h"
#include "cpu/simd/tiles.h"
#include "cpu/simd/vectors.h"

namespace lowbit::LOWBIT_ISA {

template <class Tile, class Slab>
__attribute__((noinline, flatten)) void run_tile(const WeightSlab& slab, const FlatScales& scales,
                                                 const Slab* x, float* sums) {
  _Pragma("GCC unroll 1") for (int panel = 0; panel < slab.panels; panel += Tile::kPanels) {
    Tile::run(slab, scales, panel, x, sums);
  }
}

// Asks for what a block needs next a little at a time, so that the tiles never wait for it.
class Lookahead {
 public:
  Lookahead(const WeightSlab& slab, const ProductBlock& block, bool is_last_slab, int tiles)
      : slab_(slab),
        block_(block),
        is_last_slab_(is_last_slab),
        portion_(round_up(ceil_div(slab.bytes, tiles), kLineBytes)) {}

  void before_tile(int token, int count) {
    for (const int end = std::min(slab_.bytes, done_ + portion_); done_ < end;
         done_ += kLineBytes) {
      for (const uint8_t* start : slab_.groups)
        __builtin_prefetch(start + slab_.bytes + done_, 0, 2);
    }
    for (int t = token; is_last_slab_ && t < token + count; ++t) {
      for (int p = 0; p < kBlockPanels; ++p) {
        const int64_t row = (block_.first_panel + p * block_.panel_stride) * kPanelRows;
        __builtin_prefetch(block_.out.at(block_.first_token + t, row), 1, 2);
      }
    }
  }

 private:
  const WeightSlab& slab_;
  const ProductBlock& block_;
  const bool is_last_slab_;
  const int portion_;
  int done_ = 0;
};

template <class Product, class Codec>
void multiply_slab(const WeightSlab& slab, const ProductBlock& block, bool is_last,
                   const typename Product::Slab* x, float* sums) {
  using Unpacked = typename Product::Unpacked;
  const int tokens = block.tokens;
  if (tokens > 1 || kOneTokenPrefetches) slab.prefetch_after_groups();
  if (slab.minimum_type != ScaleType::kNone) add_minimums(slab, x, tokens, sums);
  const FlatScales scales(slab);
  const bool unpacks = tokens >= Product::kUnpackFromTokens;
  alignas(kLineBytes) uint8_t codes[kBlockPanels][kSlabColumns * Unpacked::kColumnBytes];
  WeightSlab unpacked = slab;
  for (int panel = 0; unpacks && !std::is_same_v<Codec, Unpacked> && panel < kBlockPanels;
       ++panel) {
    Product::unpack(slab, panel, codes[panel]);
    unpacked.codes[panel] = codes[panel];
  }
  int tiles = ceil_div(tokens, Product::kTileTokens);
  const bool looks_ahead = tiles > 1;
  Lookahead lookahead(slab, block, is_last, tiles);
  for (int token = 0, count; tiles > 0; --tiles, token += count) {
    // Every tile on the stored codes unpacks them again, so a short one runs slowly.
    count =
        unpacks ? std::min(tokens - token, Product::kTileTokens) : ceil_div(tokens - token, tiles);
    if (looks_ahead) lookahead.before_tile(token, count);
    float* own_sums = sums + token * kBlockRows;
    if (!unpacks || !Product::run_unpacked(unpacked, scales, x + token, count, own_sums)) {
      Product::run(slab, scales, x + token, count, own_sums);
    }
  }
  if constexpr (std::is_same_v<typename Product::Slab, Int8Slab>) {
    if (unpacks) return add_outliers<Unpacked>(unpacked, scales, x, tokens, sums);
    add_outliers<Codec>(slab, scales, x, tokens, sums);
  }
}

template <template <class> class ProductOf, class Codec>
void multiply_slabs(const PackedWeight& weight, const Activations& activations,
                    const ProductBlock& block, float* sums) {
  using Product = ProductOf<Codec>;
  const auto* x = static_cast<const typename Product::Slab*>(activations.slabs) + block.first_token;
  WeightSlab slab(weight, block);
  for (int64_t left = weight.layout.columns; left > 0; left -= kSlabColumns) {
    slab.columns = std::min<int64_t>(left, kSlabColumns);
    with_plain_codes<Codec>(slab, weight.layout, [&](const WeightSlab& plain) {
      multiply_slab<Product, Codec>(plain, block, left <= kSlabColumns, x, sums);
    });
    slab.skip(1);
    x += activations.tokens;
  }
}

}  // namespace lowbit::LOWBIT_ISA
