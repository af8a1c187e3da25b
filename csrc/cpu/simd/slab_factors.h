// Two-level scales and minimums. They are worked out once a slab, so the tiles know of neither.
#pragma once

#include "cpu/simd/weight_slab.h"

namespace lowbit::LOWBIT_ISA {

// The scales of a slab's first `panels`, as the steps of a weight with one level of fp32.
class FlatScales {
 public:
  WeightSlab flatten(const WeightSlab& slab, int panels = kBlockPanels) {
    WeightSlab flat = slab;
    flat.scale_type = ScaleType::kF32;
    flat.step_bytes = sizeof(scales_[0][0]);
    for (int p = 0; p < panels; ++p) {
      flat.steps[p] = reinterpret_cast<const uint8_t*>(scales_[p]);
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const Floats outer = slab.outer(0, p, lane);
        for (int index = 0; index < slab.step_count(); ++index) {
          const uint8_t* step = slab.steps[p] + index * slab.step_bytes;
          store(scales_[p][index] + lane, load_inner(step, slab.scale_type, lane) * outer);
        }
      }
    }
    return flat;
  }

 private:
  alignas(kLineBytes) float scales_[kBlockPanels][kMaxSlabSteps][kPanelRows];
};

LOWBIT_INLINE Floats minimums_at(const WeightSlab& slab, int index, int panel, int lane) {
  const uint8_t* step = slab.steps[panel] + slab.minimums_offset(index);
  if (!is_inner(slab.minimum_type)) return load_scales(step, slab.minimum_type, lane);
  return load_inner(step, slab.minimum_type, lane) * slab.outer(1, panel, lane);
}

LOWBIT_INLINE float input_sum(const Int8Slab& x, const WeightSlab&, int index) {
  return x.sums[index];
}

LOWBIT_INLINE float input_sum(const FloatSlab& x, const WeightSlab& slab, int index) {
  Floats sums{};
  const int end = std::min(slab.columns, (index + 1) * slab.step);
  for (int column = index * slab.step; column < end; column += kLanes) {
    sums += load<Floats>(x.values + column);
  }
  return sum_lanes(sums);
}

// A step's minimum multiplies the sum of its inputs. The order is the same for every token.
template <class Slab>
__attribute__((noinline)) void add_minimums(const WeightSlab& slab, const Slab* x, int tokens,
                                            float* sums) {
  constexpr int kVectors = kBlockRows / kLanes;
  const int steps = slab.step_count();
  Floats minimums[kMaxSlabSteps][kVectors];
  for (int index = 0; index < steps; ++index) {
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
      minimums[index][v] = minimums_at(slab, index, slab.panel_of(v), slab.lane_of(v));
    }
  }
  for (int token = 0; token < tokens; ++token, sums += kBlockRows) {
    Floats totals[kVectors];
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = load<Floats>(sums + v * kLanes);
    for (int index = 0; index < steps; ++index) {
      const Floats inputs = splat(input_sum(x[token], slab, index));
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[v] = fma(minimums[index][v], inputs, totals[v]);
      }
    }
    LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, totals[v]);
  }
}

}  // namespace lowbit::LOWBIT_ISA
