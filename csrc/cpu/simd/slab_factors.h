// Scales and minimums. They are worked out once a slab, so the tiles know none of their types.
#pragma once

#include "cpu/simd/weight_slab.h"

namespace lowbit::LOWBIT_ISA {

// The scales of a slab's first `panels`, in fp32.
class FlatScales {
 public:
  explicit FlatScales(const WeightSlab& slab, int panels = kBlockPanels) {
    const auto fill = [&](ScaleType type) __attribute__((always_inline)) {
      for (int v = 0; v < panels * kPanelVectors; ++v) {
        const int panel = slab.panel_of(v), lane = slab.lane_of(v), groups = slab.group_count();
        const Floats outer = is_inner(type) ? slab.outer(0, panel, lane) : Floats{};
        const uint8_t* group = slab.groups[panel];
        for (int index = 0; index < groups; ++index, group += slab.group_bytes) {
          scales_[index][v] = load_factors(group, type, lane, outer);
        }
      }
    };
    const bool is_odd = slab.scale_type == ScaleType::kOddNibble;
    is_odd ? fill(ScaleType::kOddNibble) : with_common_type(slab.scale_type, fill);
  }

  Floats at(int index, int vector) const { return scales_[index][vector]; }

 private:
  Floats scales_[kMaxSlabGroups][kBlockRows / kLanes];
};

LOWBIT_INLINE Floats minimums_at(const WeightSlab& slab, int index, int panel, int lane) {
  const uint8_t* group = slab.groups[panel] + slab.minimums_offset(index);
  const Floats outer = is_inner(slab.minimum_type) ? slab.outer(1, panel, lane) : Floats{};
  return load_factors(group, slab.minimum_type, lane, outer);
}

LOWBIT_INLINE float input_sum(const Int8Slab& x, const WeightSlab&, int index) {
  return x.sums[index];
}

LOWBIT_INLINE float input_sum(const FloatSlab& x, const WeightSlab& slab, int index) {
  Floats sums{};
  const int end = std::min(slab.columns, (index + 1) * slab.group_size);
  for (int column = index * slab.group_size; column < end; column += kLanes) {
    sums += load<Floats>(x.values + column);
  }
  return sum_lanes(sums);
}

// A group's minimum multiplies the sum of its inputs. The order is the same for every token.
template <class Slab>
__attribute__((noinline)) void add_minimums(const WeightSlab& slab, const Slab* x, int tokens,
                                            float* sums) {
  constexpr int kVectors = kBlockRows / kLanes;
  const int groups = slab.group_count();
  Floats minimums[kMaxSlabGroups][kVectors];
  for (int index = 0; index < groups; ++index) {
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
      minimums[index][v] = minimums_at(slab, index, slab.panel_of(v), slab.lane_of(v));
    }
  }
  for (int token = 0; token < tokens; ++token, sums += kBlockRows) {
    Floats totals[kVectors];
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = load<Floats>(sums + v * kLanes);
    for (int index = 0; index < groups; ++index) {
      const Floats inputs = splat(input_sum(x[token], slab, index));
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[v] = fma(minimums[index][v], inputs, totals[v]);
      }
    }
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, totals[v]);
  }
}

}  // namespace lowbit::LOWBIT_ISA
