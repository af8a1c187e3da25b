// One block of a product. A few tokens each read the packed codes; many share a slab that is
// unpacked once into the cache.
#pragma once

#include <optional>

#include "cpu/simd/one_token.h"
#include "cpu/simd/slab_factors.h"
#include "cpu/simd/tiles.h"

namespace lowbit::LOWBIT_ISA {

template <class Codec>
struct Int8Product {
  using Slab = Int8Slab;
  using Unpacked = IntegerCodec<8, Codec::kValueBits>;
  template <class From, int Tokens>
  using Tile = Int8Tile<From, Tokens>;
  static constexpr int kTileTokens = kInt8TileTokens;
  static constexpr int kUnpackFromTokens = kInt8UnpackFromTokens;

  static void unpack(const WeightSlab& slab, int panel, uint8_t* to) {
    unpack_bytes<Codec>(slab, panel, to);
  }
};

template <class Codec>
struct FloatProduct {
  using Slab = FloatSlab;
  using Unpacked = FloatCodec<Code::kF32>;
  template <class From, int Tokens>
  using Tile = FloatTile<From, Tokens>;
  static constexpr int kTileTokens = kFloatTileTokens;
  static constexpr int kUnpackFromTokens = Codec::kInteger ? 0 : 4 * kTileTokens;

  static void unpack(const WeightSlab& slab, int panel, uint8_t* to) {
    unpack_floats<Codec>(slab, panel, reinterpret_cast<float*>(to));
  }
};

// Asks for the slab after this one a little at a time, so that the tiles never wait for it.
class NextSlabPrefetch {
 public:
  NextSlabPrefetch(const WeightSlab& slab, int portions)
      : slab_(slab), portion_(round_up(ceil_div(slab.bytes, portions), kLineBytes)) {}

  void some() {
    for (const int end = std::min(slab_.bytes, done_ + portion_); done_ < end;
         done_ += kLineBytes) {
      for (const uint8_t* start : slab_.steps)
        __builtin_prefetch(start + slab_.bytes + done_, 0, 2);
    }
  }

 private:
  const WeightSlab& slab_;
  const int portion_;
  int done_ = 0;
};

template <class Tile, class Slab>
__attribute__((noinline)) void run_tile(const WeightSlab& slab, const Slab* x, float* sums) {
  for (int panel = 0; panel < kBlockPanels; panel += Tile::kPanels) Tile::run(slab, panel, x, sums);
}

// `slab` holds codes that Codec reads: those of `stored`, or their unpacked copy.
template <class Product, class Codec>
void run_tiles(const WeightSlab& slab, const WeightSlab& stored, const typename Product::Slab* x,
               int tokens, float* sums) {
  const auto run = [&](int token, int count) {
    with_constant<Product::kTileTokens>(count, [&](auto constant) {
      run_tile<typename Product::template Tile<Codec, constant>>(slab, x + token,
                                                                 sums + token * kBlockRows);
    });
  };
  if (tokens <= Product::kTileTokens) return run(0, tokens);
  int tiles = ceil_div(tokens, Product::kTileTokens);
  NextSlabPrefetch prefetch(stored, tiles);
  for (int token = 0, count; tiles > 0; --tiles, token += count) {
    count = ceil_div(tokens - token, tiles);  // Even tiles: a short one runs slowly.
    prefetch.some();
    run(token, count);
  }
}

template <class Product, class Codec>
void multiply_slab(const WeightSlab& stored, const typename Product::Slab* x, int tokens,
                   float* sums) {
  using Unpacked = typename Product::Unpacked;
  stored.prefetch_after_steps();
  if (stored.minimum_type != ScaleType::kNone) add_minimums(stored, x, tokens, sums);
  FlatScales buffer;
  std::optional<WeightSlab> flat;
  const WeightSlab& slab =
      is_inner(stored.scale_type) ? flat.emplace(buffer.flatten(stored)) : stored;
  if constexpr (Product::kUnpackFromTokens > 0) {
    if (tokens < Product::kUnpackFromTokens || std::is_same_v<Codec, Unpacked>) {
      return run_tiles<Product, Codec>(slab, stored, x, tokens, sums);
    }
  }
  alignas(kLineBytes) uint8_t codes[kBlockPanels][kSlabColumns * Unpacked::kColumnBytes];
  WeightSlab unpacked = slab;
  for (int panel = 0; panel < kBlockPanels; ++panel) {
    Product::unpack(slab, panel, codes[panel]);
    unpacked.codes[panel] = codes[panel];
  }
  run_tiles<Product, Unpacked>(unpacked, stored, x, tokens, sums);
}

template <template <class> class ProductOf, class Codec>
void multiply_slabs(const PackedWeight& weight, const Activations& activations,
                    const ProductBlock& block, float* sums) {
  using Product = ProductOf<Codec>;
  const auto* x = static_cast<const typename Product::Slab*>(activations.slabs) + block.first_token;
  WeightSlab slab(weight, block.first_panel, block.panel_stride);
  for (int64_t left = weight.layout.columns; left > 0; left -= kSlabColumns) {
    slab.columns = std::min<int64_t>(left, kSlabColumns);
    multiply_slab<Product, Codec>(slab, x, block.tokens, sums);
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
  for (int p = 0; p < kBlockPanels; ++p) {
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
      if (activations.int8 && activations.tokens == 1) {
        return with_step(weight.layout.step, [&](auto step) {
          OneToken<Codec, step>::run(weight, static_cast<const Int8Slab*>(activations.slabs), block, sums);
        });
      }
      if (activations.int8)
        return multiply_slabs<Int8Product, Codec>(weight, activations, block, sums);
    }
    multiply_slabs<FloatProduct, Codec>(weight, activations, block, sums);
  });
  write_block(weight, block, sums);
}

}  // namespace lowbit::LOWBIT_ISA
