// The product of any weight and inputs in fp32, a slab at a time.
#include "cpu/simd/slab_product.h"

namespace lowbit::LOWBIT_ISA {
namespace {

template <class Codec>
struct FloatProduct {
  using Slab = FloatSlab;
  using Unpacked = FloatCodec<Code::kF32>;
  static constexpr int kTileTokens = kFloatTileTokens, kUnpackedTokens = kTileTokens;

  static bool unpacks(const WeightSlab&, const ProductBlock& block) {
    return Codec::kInteger || block.tokens >= 4 * kTileTokens;
  }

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

  static void run_unpacked(const WeightSlab& slab, const FlatScales& scales, const Slab* x,
                           int tokens, float* sums) {
    FloatProduct<Unpacked>::run(slab, scales, x, tokens, sums);
  }
};

}  // namespace

void multiply_floats(const PackedWeight& weight, const Activations& activations,
                     const ProductBlock& block, float* sums) {
  with_codec(weight.layout, [&]<class Codec>(Codec) {
    multiply_slabs<FloatProduct, Codec>(weight, activations, block, sums);
  });
}

}  // namespace lowbit::LOWBIT_ISA
