// One block of a product. A few tokens each read the packed codes; many share a slab that is
// unpacked once into the cache. A Product gives `run` for the first, and `run_unpacked`.
#pragma once

#include "cpu/simd/outlier_product.h"
#include "cpu/simd/parts.h"
#include "cpu/simd/tiles.h"
#include "cpu/simd/vectors.h"

namespace lowbit::LOWBIT_ISA {

template <class Tile, class Factors, class Slab>
__attribute__((noinline, flatten)) void run_tile(const WeightSlab& slab, const Factors& scales,
                                                 const Slab* x, float* sums) {
  if constexpr (Tile::kPanels == kBlockPanels) return Tile::run(slab, scales, 0, x, sums);
  _Pragma("GCC unroll 1") for (int panel = 0; panel < slab.panels; panel += Tile::kPanels) {
    Tile::run(slab, scales, panel, x, sums);
  }
}

// Asks for what a block needs next a little at a time, so that the tiles never wait for it.
class Lookahead {
 public:
  // A thread's next block is usually the next panels, so the last slab is followed by their first.
  Lookahead(const WeightSlab& slab, const ProductBlock& block, bool is_last_slab)
      : slab_(slab),
        block_(block),
        is_last_slab_(is_last_slab),
        next_(slab.bytes + (is_last_slab && block.panel_stride == 1
                                ? slab.groups[kBlockPanels - 1] - slab.groups[0]
                                : 0)),
        token_bytes_(ceil_div(slab.bytes, block.tokens)) {}

  void before_tile(int token, int count) {
    for (const int end = std::min(slab_.bytes, (token + count) * token_bytes_); done_ < end;
         done_ += kLineBytes) {
      for (const uint8_t* start : slab_.groups) __builtin_prefetch(start + next_ + done_, 0, 2);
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
  const int64_t next_;
  const int token_bytes_;
  int done_ = 0;
};

// A block's inputs do not fit the first cache beside its codes.
LOWBIT_INLINE void prefetch_inputs(const void* x, int tokens) {
  for (int t = 0; t < tokens; ++t) {
    const char* own = static_cast<const char*>(x) + t * sizeof(Int8Slab);
    repeat<offsetof(Int8Slab, sums) / kLineBytes>(
        [&](int line) { __builtin_prefetch(own + line * kLineBytes); });
  }
}

template <class Product, class Codec>
void multiply_slab(const WeightSlab& slab, const ProductBlock& block, bool is_last,
                   const typename Product::Slab* x, float* sums) {
  using Unpacked = typename Product::Unpacked;
  constexpr bool kIsInt8 = std::is_same_v<typename Product::Slab, Int8Slab>;
  const int tokens = block.tokens;
  const bool unpacks = Product::unpacks(slab, block);
  const int most = unpacks ? Product::kUnpackedTokens : Product::kTileTokens;
  if (tokens <= most && (tokens > 1 || kOneTokenPrefetches)) slab.prefetch_after_groups();
  if (slab.minimum_type != ScaleType::kNone && !(kIsInt8 && slab.has_integer_scales)) {
    add_minimums(slab, x, tokens, sums);
  }
  const std::conditional_t<kIsInt8, Int8Factors, FlatScales> scales(slab);
  alignas(kLineBytes) uint8_t codes[kBlockPanels][kSlabColumns * Unpacked::kColumnBytes];
  WeightSlab unpacked = slab;
  for (int panel = 0; unpacks && !std::is_same_v<Codec, Unpacked> && panel < kBlockPanels;
       ++panel) {
    Product::unpack(slab, panel, codes[panel]);
    unpacked.codes[panel] = codes[panel];
  }
  Lookahead lookahead(slab, block, is_last);
  int token = 0;
  if constexpr (kIsInt8 && kMatrixTokens > 0) {
    if (unpacks && block.uses_matrix_unit && slab.columns % slab.group_size == 0) {
      token = Product::run_on_matrix_unit(unpacked, scales, x, tokens, sums, lookahead);
    }
  }
  OutlierList outliers;
  if constexpr (kIsInt8) outliers.add(x, 0, token);
  for (int tiles = ceil_div(tokens - token, most), count; tiles > 0; --tiles, token += count) {
    // Every tile on the stored codes unpacks them again, so a short one runs slowly.
    count = unpacks ? std::min(tokens - token, most) : ceil_div(tokens - token, tiles);
    if (tokens > most) lookahead.before_tile(token, count);
    if (kIsInt8 && unpacks) prefetch_inputs(x + token + count, count);
    (unpacks ? Product::run_unpacked : Product::run)(unpacked, scales, x + token, count,
                                                     sums + token * kBlockRows);
    if constexpr (kIsInt8) outliers.add(x, token, count);
  }
  if constexpr (kIsInt8) {
    if (unpacks) return add_outliers<Unpacked>(unpacked, scales, x, outliers, sums);
    add_outliers<Codec>(slab, scales, x, outliers, sums);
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
