// Choosing the inputs that are not rounded. Trained models have a few that are tens to thousands of
// times the rest. Only the token's own values decide, so the choice is the same in any batch.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "cpu/kernel_table.h"
#include "cpu/simd/vector.h"

namespace lowbit::LOWBIT_ISA {

// Of the values whose squares are at most `ceiling`. Zeros do not count: rounding keeps them.
template <DType Type>
float mean_square(const char* row, int64_t count, float ceiling) {
  constexpr int kChains = 4, kBytes = kLanes * size_of(Type);
  Floats sums[kChains] = {};
  Ints counted{};
  const auto add = [&](const char* from) __attribute__((always_inline)) {
    LOWBIT_UNROLL for (int chain = 0; chain < kChains; ++chain) {
      const Floats values = load_floats<Type>(from + chain * kBytes), squares = values * values;
      const Floats kept = squares <= ceiling ? squares : Floats{};
      sums[chain] += kept;
      counted -= Ints(kept) > 0;
    }
  };
  for (; count >= kChains * kLanes; count -= kChains * kLanes, row += kChains * kBytes) add(row);
  if (count > 0) {
    char tail[kChains * kBytes] = {};
    std::memcpy(tail, row, count * size_of(Type));
    add(tail);
  }
  return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3])) / std::max(1, sum_lanes(counted));
}

// The magnitude above which an input is an outlier, as a multiple of the others' root mean square.
inline float outlier_limit(const void* row, DType dtype, int64_t count) {
  constexpr float kMultiple = 10;  // In SmolLM2 one input in 600 passes it.
  constexpr int kMostPasses = 3;
  float ceiling = std::numeric_limits<float>::infinity();
  for (int pass = 0; pass < kMostPasses; ++pass) {
    const float before = ceiling;
    with_dtype(dtype, [&](auto type) {
      ceiling =
          kMultiple * kMultiple * mean_square<type>(static_cast<const char*>(row), count, before);
    });
    if (ceiling == 0) return std::sqrt(before);  // The squares are too small for floats.
    if (ceiling > before / 2) break;             // No huge value was hiding smaller ones.
  }
  return std::sqrt(ceiling);
}

// The largest magnitude's bits, with its column in place of their low byte.
inline int32_t peak_and_column(const float* values) {
  static_assert(kSlabColumns == 256);
  Ints peaks{};
  LOWBIT_UNROLL for (int column = 0; column < kSlabColumns; column += kLanes) {
    peaks = max(peaks, (load<Ints>(values + column) & 0x7FFFFF00) | (lane_numbers() + column));
  }
  return largest_lane(peaks);
}

// Takes the largest first. Returns the other values: `values` itself, or a copy in `spare`.
inline const float* take_outliers(const float* values, float limit, float* spare, Int8Slab& slab) {
  const int32_t limit_bits = std::bit_cast<int32_t>(limit) | 0xFF;
  int& count = slab.outlier_count = 0;
  for (int32_t peak; count < kMaxOutliers && (peak = peak_and_column(values)) > limit_bits;) {
    if (values != spare) std::copy_n(values, kSlabColumns, spare);
    values = spare;
    slab.outliers.columns[count] = peak & 0xFF;
    slab.outliers.values[count++] = std::exchange(spare[peak & 0xFF], 0.0f);
  }
  return values;
}

}  // namespace lowbit::LOWBIT_ISA
