// The product for one token, which has to keep up with memory. It rounds exactly as the tiles do.
// Operands: the token's Int8Slabs, and integer codes packed as in layout.h. Scales are read where
// they lie. The result, before row scales, overwrites sums[kBlockRows].
// Tile: 1 token by Panels panels, over all columns, in registers. Panels must divide kBlockPanels.
#pragma once

#include "cpu/simd/dots.h"
#include "cpu/simd/outlier_product.h"

namespace lowbit::LOWBIT_ISA {

template <class Codec, int GroupSize, int Panels, Prefetch Into>
class OneToken {
 public:
  __attribute__((noinline, flatten)) static void run(const PackedWeight& weight,
                                                     const Int8Slab* inputs,
                                                     const ProductBlock& block, float* sums) {
    for (int panel = 0; panel < kBlockPanels; panel += Panels) {
      WeightSlab slab(weight, block.first_panel + panel * block.panel_stride, block.panel_stride);
      Floats totals[kVectors] = {};
      const Int8Slab* x = inputs;
      for (int64_t left = weight.layout.columns; left > 0; left -= kSlabColumns, ++x) {
        slab.columns = std::min<int64_t>(left, kSlabColumns);
        slab.prefetch_after_groups<Into>(Panels);
        if (slab.minimum_type != ScaleType::kNone) add_minimums(slab, *x, totals);
        add_codes(slab, *x, totals);
        slab.skip(1);
      }
      store(sums + panel * kPanelRows, totals);
    }
  }

 private:
  static constexpr int kVectors = Panels * kPanelVectors;
  static constexpr int kQuads = std::min(GroupSize / 4, kQuadsPerChunk);
  using Sum = DotSum<Codec::kValueBits, kQuads>;
  using Vectors = Floats[kVectors];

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
    with_common_type(stored, [&](ScaleType type) {
      repeat<kVectors>([&](int v) {
        use(v,
            load_factors(slab.groups[slab.panel_of(v)] + offset, type, slab.lane_of(v), outer[v]));
      });
    });
  }

  static LOWBIT_INLINE void add_minimums(const WeightSlab& slab, const Int8Slab& x,
                                         Vectors& totals) {
    Vectors outer;
    load_outer(slab, 1, slab.minimum_type, outer);
    for (int index = 0; index * GroupSize < slab.columns; ++index) {
      for_each_factor(slab, slab.minimums_offset(index), slab.minimum_type, outer,
                      [&](int v, Floats minimums) {
                        totals[v] = fma(minimums, splat(x.sums[index]), totals[v]);
                      });
    }
  }

  static LOWBIT_INLINE void add_codes(const WeightSlab& slab, const Int8Slab& x, Vectors& totals) {
    Vectors outer;
    load_outer(slab, 0, slab.scale_type, outer);
    for (int column = 0; column < slab.columns; column += std::max(GroupSize, kChunkColumns)) {
      add_group<0>(slab, x, column, outer, totals);
      if constexpr (GroupSize < kChunkColumns) add_group<kQuads>(slab, x, column, outer, totals);
    }
    for (int i = 0; i < x.outliers.count; ++i) {
      const Outlier<Codec> outlier(slab, x.outliers, i);
      for_each_factor(slab, outlier.group * slab.group_bytes, slab.scale_type, outer,
                      [&](int v, Floats scales) { totals[v] = outlier.add(v, scales, totals[v]); });
    }
  }

  template <int FirstQuad>
  static LOWBIT_INLINE void add_group(const WeightSlab& slab, const Int8Slab& x, int column,
                                      const Vectors& outer, Vectors& totals) {
    const int index = unsigned(column + FirstQuad * 4) / GroupSize;
    const int end = std::min(slab.columns, column + GroupSize);
    Sum dots[1][kVectors];
    start_dots(dots, slab, 0, index, &x);
    do {
      add_chunk<Codec, FirstQuad, kQuads, Into>(dots, slab, 0, column, &x);
      column += kChunkColumns;
    } while (GroupSize > kChunkColumns && column < end);
    for_each_factor(
        slab, index * slab.group_bytes, slab.scale_type, outer, [&](int v, Floats scales) {
          totals[v] = fma(to_floats(dots[0][v].total), scales * x.scales[index], totals[v]);
        });
  }
};

// Neighbouring panels make one stream if they are read in turn. Others are read side by side.
template <class Codec>
void multiply_one_token(const PackedWeight& weight, const Int8Slab* x, const ProductBlock& block,
                        float* sums) {
  constexpr Prefetch kSideBySide = kOneTokenPrefetches ? Prefetch::kSecondLevel : Prefetch::kNone;
  with_group_size(weight.layout.group_size, [&](auto size) {
    if (block.panel_stride == 1) {
      OneToken<Codec, size, 1, Prefetch::kFirstLevel>::run(weight, x, block, sums);
    } else {
      OneToken<Codec, size, kOneTokenPanels, kSideBySide>::run(weight, x, block, sums);
    }
  });
}

}  // namespace lowbit::LOWBIT_ISA
