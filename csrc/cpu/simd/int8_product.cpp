// The product of integer codes and rounded inputs, a slab at a time.
#include "cpu/simd/slab_product.h"

namespace lowbit::LOWBIT_ISA {
namespace {

template <class Codec>
struct Int8Product {
  using Slab = Int8Slab;
  using Unpacked = IntegerCodec<8, std::max(Codec::kValueBits, kNarrowestSum)>;
  static constexpr int kTileTokens = kInt8TileTokens, kUnpackedTokens = kUnpackedTileTokens;

  // Integer scales have no tile here for the stored codes, since their few tokens are streamed.
  static bool unpacks(const WeightSlab& slab, const ProductBlock& block) {
    if (slab.has_integer_scales) return true;
    // Whole bytes gain less from the tile for many tokens, which does not prefetch them.
    const int fewest = kInt8UnpackFromTokens * (std::is_same_v<Codec, Unpacked> ? 3 : 1);
    const bool has_unit = kMatrixTokens > 0 && block.uses_matrix_unit;
    return block.tokens >= fewest || (has_unit && block.tokens >= 2 * kStreamingTokens);
  }

  static void unpack(const WeightSlab& slab, int panel, uint8_t* to) {
    unpack_bytes<Codec>(slab, panel, to);
  }

  static void run(const WeightSlab& slab, const Int8Factors& scales, const Slab* x, int tokens,
                  float* sums) {
    with_constant<kTileTokens>(
        tokens, [&](auto count) { run_tile<Int8Tile<Codec, count>>(slab, scales, x, sums); });
  }

  static void run_unpacked(const WeightSlab& slab, const Int8Factors& scales, const Slab* x,
                           int tokens, float* sums) {
    if constexpr (Codec::kMayHaveIntegerScales) {
      if (slab.has_integer_scales) return run_on_bytes<true>(slab, scales, x, tokens, sums);
    }
    run_on_bytes<false>(slab, scales, x, tokens, sums);
  }

  template <bool IntegerScales>
  static void run_on_bytes(const WeightSlab& slab, const Int8Factors& scales, const Slab* x,
                           int tokens, float* sums) {
    if (tokens < kUnpackedTokens) {
      return with_constant<kUnpackedTokens - 1>(tokens, [&](auto count) {
        run_tile<Int8Tile<Unpacked, count, 0, IntegerScales>>(slab, scales, x, sums);
      });
    }
    with_group_size(slab.group_size, [&](auto size) {
      if constexpr (!IntegerScales || size <= kChunkColumns) {
        run_tile<Int8Tile<Unpacked, kUnpackedTokens, size, IntegerScales>>(slab, scales, x, sums);
      }
    });
  }

  // Returns how many of the first tokens it has taken.
  template <class Unit = MatrixUnit>
  static int run_on_matrix_unit(const WeightSlab& slab, const Int8Factors& scales, const Slab* x,
                                int tokens, float* sums, Lookahead& lookahead) {
    const Unit unit(slab.codes, slab.columns, slab.group_size,
                    DotSum<Unpacked::kValueBits, kQuadsPerChunk>::kBias);
    const auto add = slab.has_integer_scales ? add_matrix_dots<Unpacked, Unit::kTokens, true>
                                             : add_matrix_dots<Unpacked, Unit::kTokens, false>;
    alignas(kLineBytes) typename Unit::Dots dots[kMaxSlabGroups];
    int token = 0;
    for (; token + Unit::kTokens <= tokens; token += Unit::kTokens) {
      lookahead.before_tile(token, Unit::kTokens);
      for (int panel = 0; panel < slab.panels; ++panel) {
        unit.multiply(panel, x + token, dots);
        add(slab, scales, panel, dots, x + token, sums + token * kBlockRows);
      }
    }
    return token;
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
