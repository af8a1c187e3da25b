// One block of a product. A few tokens each read the packed codes; many share a slab that is
// unpacked once into the cache.
#pragma once

#include "cpu/simd/few_tokens.h"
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

// A product gives `run`, for a few tokens on the stored codes, and `run_unpacked`.
template <class Codec>
struct Int8Product {
  using Slab = Int8Slab;
  using Unpacked = IntegerCodec<8, Codec::kValueBits>;
  static constexpr int kTileTokens = kInt8TileTokens;
  // Whole bytes gain less from the tile for many tokens, which does not prefetch them.
  static constexpr int kUnpackFromTokens =
      kInt8UnpackFromTokens * (std::is_same_v<Codec, Unpacked> ? 2 : 1);

  static void unpack(const WeightSlab& slab, int panel, uint8_t* to) {
    unpack_bytes<Codec>(slab, panel, to);
  }

  static void run(const WeightSlab& slab, const FlatScales& scales, const Slab* x, int tokens,
                  float* sums) {
    with_constant<kTileTokens>(
        tokens, [&](auto count) { run_tile<Int8Tile<Codec, count>>(slab, scales, x, sums); });
  }

  // Returns false if it has no tile for so few tokens.
  static bool run_unpacked(const WeightSlab& slab, const FlatScales& scales, const Slab* x,
                           int tokens, float* sums) {
    if (tokens < kTileTokens) return false;
    with_group_size(slab.group_size, [&](auto size) {
      run_tile<Int8Tile<Unpacked, kTileTokens, size>>(slab, scales, x, sums);
    });
    return true;
  }
};

template <class Codec>
struct FloatProduct {
  using Slab = FloatSlab;
  using Unpacked = FloatCodec<Code::kF32>;
  static constexpr int kTileTokens = kFloatTileTokens;
  static constexpr int kUnpackFromTokens = Codec::kInteger ? 0 : 4 * kTileTokens;

  static void unpack(const WeightSlab& slab, int panel, uint8_t* to) {
    unpack_floats<Codec>(slab, panel, reinterpret_cast<float*>(to));
  }

  static void run(const WeightSlab& slab, const FlatScales& scales, const Slab* x, int tokens,
                  float* sums) {
    if constexpr (!Codec::kInteger) {
      with_constant<kTileTokens>(
          tokens, [&](auto count) { run_tile<FloatTile<Codec, count>>(slab, scales, x, sums); });
    }
  }

  static bool run_unpacked(const WeightSlab& slab, const FlatScales& scales, const Slab* x,
                           int tokens, float* sums) {
    FloatProduct<Unpacked>::run(slab, scales, x, tokens, sums);
    return true;
  }
};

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

template <DType Type>
void write_panel(const PackedWeight& weight, const ProductBlock& block, int64_t panel,
                 const float* sums) {
  const int64_t first_row = panel * kPanelRows;
  const int rows = std::min<int64_t>(kPanelRows, weight.layout.rows - first_row);
  const uint8_t* row_scales = weight.row_scales(panel);
  float bias[kPanelRows] = {};
  if (block.bias.data) to_float(block.bias.at(0, first_row), block.bias.dtype, rows, bias);
  for (int token = 0; token < block.tokens; ++token, sums += kBlockRows) {
    char whole[kPanelRows * size_of(Type)];
    LOWBIT_UNROLL for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      const Floats scales = load<Floats>(row_scales + lane * sizeof(float));
      store_floats<Type>(whole + lane * size_of(Type),
                         fma(load<Floats>(sums + lane), scales, load<Floats>(bias + lane)));
    }
    void* out = block.out.at(block.first_token + token, first_row);
    if (rows == kPanelRows) {
      std::memcpy(out, whole, sizeof(whole));  // A constant size makes it one vector store.
    } else {
      std::memcpy(out, whole, rows * size_of(Type));
    }
  }
}

inline void write_block(const PackedWeight& weight, const ProductBlock& block, const float* sums) {
  for (int p = 0; p < block.panels; ++p) {
    const int64_t panel = block.first_panel + p * block.panel_stride;
    if (panel >= weight.layout.panels()) return;
    with_dtype(block.out.dtype,
               [&](auto type) { write_panel<type>(weight, block, panel, sums + p * kPanelRows); });
  }
}

inline void multiply(const PackedWeight& weight, const Activations& activations,
                     const ProductBlock& block) {
  alignas(kLineBytes) float sums[kBlockTokens * kBlockRows];
  std::fill_n(sums, block.tokens * kBlockRows, 0.0f);
  with_codec(weight.layout, [&]<class Codec>(Codec) {
    if constexpr (Codec::kInteger) {
      const bool streams = activations.int8 && !weight.layout.codebook.entries;
      if constexpr (kOneTokenPanels > 0) {
        if (streams && activations.tokens == 1) {
          return multiply_one_token<Codec>(weight, activations, block, sums);
        }
      }
      if (streams && multiply_few_tokens<Codec>(weight, activations, block, sums)) return;
      if (activations.int8)
        return multiply_slabs<Int8Product, Codec>(weight, activations, block, sums);
    }
    multiply_slabs<FloatProduct, Codec>(weight, activations, block, sums);
  });
  write_block(weight, block, sums);
}

}  // namespace lowbit::LOWBIT_ISA
