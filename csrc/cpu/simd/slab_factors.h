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

// All that a tile for rounded inputs reads of a slab but its codes.
struct Int8Factors : FlatScales {
  static constexpr int kVectors = kBlockRows / kLanes;

  // The rest is only there beside integer scales. An inner level is in the low half of a lane.
  Ints inner_scales[kMaxSlabGroups][kVectors];
  Ints minimum_pairs[kMaxSlabGroups / 2][kVectors];  // The next group's is in the high half.
  Floats minimums[kMaxSlabGroups][kVectors];         // For outliers.
  Floats outer[2][kVectors];

  explicit Int8Factors(const WeightSlab& slab) : FlatScales(slab) {
    if (!slab.has_integer_scales) return;
    const int groups = slab.group_count(), stride = slab.group_bytes;
    const auto each_group = [&](int level, ScaleType stored, int offset, const auto& take) {
      with_common_type(stored, [&](ScaleType type) __attribute__((always_inline)) {
        for (int v = 0; v < kVectors; ++v) {
          const int panel = slab.panel_of(v), lane = slab.lane_of(v);
          outer[level][v] = slab.outer(level, panel, lane);
          for (int index = 0; index < groups; ++index) {
            take(index, v, load_inner(slab.groups[panel] + offset + index * stride, type, lane));
          }
        }
      });
    };
    each_group(0, slab.scale_type, 0,
               [&](int index, int v, Ints inner) { inner_scales[index][v] = inner & 0xFFFF; });
    if (slab.minimum_type == ScaleType::kNone) return;
    each_group(1, slab.minimum_type, slab.minimums_offset(0), [&](int index, int v, Ints inner) {
      minimums[index][v] = to_floats(inner) * outer[1][v];
      Ints& pair = minimum_pairs[index / 2][v];
      pair = index % 2 ? pair | inner << 16 : inner & 0xFFFF;
    });
  }

  // As SpanTotals::add takes them.
  template <bool IntegerScales>
  LOWBIT_INLINE auto for_totals(int index, int vector) const {
    if constexpr (IntegerScales) {
      return inner_scales[index][vector];
    } else {
      return at(index, vector);
    }
  }
};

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
