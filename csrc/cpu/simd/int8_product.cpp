// The product of integer codes and rounded inputs, a slab at a time.
#include "cpu/simd/slab_product.h"

namespace lowbit::LOWBIT_ISA {
namespace {

template <class Codec>
struct Int8Product {
  using Slab = Int8Slab;
  using Unpacked = IntegerCodec<8, std::max(Codec::kValueBits, kNarrowestSum)>;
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

}  // namespace

void multiply_int8(const PackedWeight& weight, const Activations& activations,
                   const ProductBlock& block, float* sums) {
  with_codec(weight.layout, [&]<class Codec>(Codec) {
    if constexpr (Codec::kInteger)
      multiply_slabs<Int8Product, Codec>(weight, activations, block, sums);
  });
}

}  // namespace lowbit::LOWBIT_ISA
