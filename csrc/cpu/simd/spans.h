// From the groups' dot products to a product's sums. Every tile for rounded inputs takes this way,
// so that a row's result does not depend on its batch.
//
// The groups of a span add up in units of its inputs' scale, which is applied once at the end.
// With integer scales they add up as integers, at one instruction each.
#pragma once

#include "cpu/simd/slab_factors.h"

namespace lowbit::LOWBIT_ISA {

template <int Tokens, int Vectors, bool IntegerScales>
class SpanTotals {
 public:
  using Lanes = std::conditional_t<IntegerScales, Ints, Floats>;
  static constexpr int kColumns = IntegerScales ? kSlabColumns : kSpanColumns;

  LOWBIT_INLINE SpanTotals() {
    repeat<Tokens>([&](int t) { repeat<Vectors>([&](int v) { totals_[t][v] = Lanes{}; }); });
  }

  // An integer scale is in the low half of its lane, and its dot product must fit 16 bits.
  LOWBIT_INLINE void add(int token, int vector, Ints dots, Lanes scales) {
    Lanes& total = totals_[token][vector];
    if constexpr (!IntegerScales) {
      total = fma(to_floats(dots), scales, total);
    } else if constexpr (kLanes > 4) {
      total = add_pair_products(total, dots, scales);
    } else {
      total += dots * (Ints(Words(scales) << 16) >> 16);
    }
  }

  LOWBIT_INLINE void add_pairs(int token, int vector, Ints a, Ints b) {
    totals_[token][vector] = add_pair_products(totals_[token][vector], a, b);
  }

  // The span starts at `column`. `outer` has each vector's outer level, which only integers need.
  LOWBIT_INLINE void add_to(float* sums, const Int8Slab* x, unsigned column,
                            const Floats* outer) const {
    asm volatile("" : "+r"(sums));  // Or GCC holds the sums over all spans, and has to spill them.
    repeat<Tokens>([&](int t) {
      const Floats unit = splat(x[t].scales[column / kSpanColumns]);
      repeat<Vectors>([&](int v) {
        Floats value = Floats(totals_[t][v]);
        if constexpr (IntegerScales) value = to_floats(totals_[t][v]) * outer[v];
        float* sum = sums + t * kBlockRows + v * kLanes;
        store(sum, fma(value, unit, load<Floats>(sum)));
      });
    });
  }

 private:
  Lanes totals_[Tokens][Vectors];
};

// For a slab with integer scales, before its codes. `first` is the tile's first vector.
template <int Tokens, int Vectors>
LOWBIT_INLINE void add_integer_minimums(const WeightSlab& slab, const Int8Factors& factors,
                                        int first, const Int8Slab* x, float* sums) {
  if (slab.minimum_type == ScaleType::kNone) return;
  SpanTotals<Tokens, Vectors, true> totals;
  const int groups = slab.group_count();
  _Pragma("GCC unroll 1") for (int pair = 0; 2 * pair < groups; ++pair) {
    Ints minimums[Vectors];
    repeat<Vectors>([&](int v) { minimums[v] = held(factors.minimum_pairs[pair][first + v]); });
    repeat<Tokens>([&](int t) {
      const Ints inputs = splat(load<int32_t>(x[t].code_sums + 2 * pair));
      repeat<Vectors>([&](int v) { totals.add_pairs(t, v, minimums[v], inputs); });
    });
  }
  totals.add_to(sums, x, 0, factors.outer[1] + first);
}

}  // namespace lowbit::LOWBIT_ISA
