#include "cpu/int4_search.h"

#include <algorithm>

namespace lowbit {
namespace {

// Each lane has a group of its own, so no sum crosses lanes and their number changes no bit.
constexpr int kLanes = 8;
using Lanes = float __attribute__((vector_size(4 * kLanes)));

constexpr float kTopCode = 15;
// The group's range is spread over so many steps. With more than 15, its extremes are clipped.
constexpr float kFewestSteps = 13.5f, kStepsApart = 0.125f;
constexpr int kSpreads = 29;
constexpr float kRounder = 12582912;  // Adding it leaves no bit for a fraction.

[[gnu::always_inline]] inline void clamp(Lanes& x, const Lanes& low, const Lanes& high) {
  x = x > low ? x : low;
  x = x < high ? x : high;
}

[[gnu::always_inline]] inline void search_lanes(const Int4Search& search, int64_t first,
                                                int count) {
  Lanes x[kSearchedGroup] = {}, weights[kSearchedGroup] = {}, weighted[kSearchedGroup];
  for (int lane = 0; lane < count; ++lane) {
    const float* values = search.values + (first + lane) * kSearchedGroup;
    const float* own = search.importance + (first + lane) % search.groups_per_row * kSearchedGroup;
    for (int k = 0; k < kSearchedGroup; ++k) {
      x[k][lane] = values[k];
      weights[k][lane] = own[k];
    }
  }
  const Lanes none = {}, top = none + kTopCode;
  Lanes low = none, high = none;
  for (const Lanes& value : x) {
    low = value < low ? value : low;
    high = value > high ? value : high;
  }
  // In units of half the range, nothing overflows.
  const Lanes half = high * 0.5f - low * 0.5f, unit = half > none ? half : top;
  for (int k = 0; k < kSearchedGroup; ++k) {
    x[k] /= unit;
    weighted[k] = weights[k] * x[k];
  }
  const Lanes middle = (high * 0.5f + low * 0.5f) / unit;
  Lanes best_gain = none, best_scale = none, best_zero = none;
  for (int spread = 0; spread < kSpreads; ++spread) {
    const float per_unit = (kFewestSteps + kStepsApart * spread) / 2;
    const Lanes below = (kTopCode / 2 - 0.5f - middle * per_unit + kRounder) - kRounder;
    for (const float above : {0.f, 1.f}) {
      Lanes zero = below + above, along = none, length = none;
      clamp(zero, none, top);
      const Lanes lowest = -zero, highest = top - zero;
      for (int k = 0; k < kSearchedGroup; ++k) {
        Lanes code = (x[k] * per_unit + kRounder) - kRounder;
        clamp(code, lowest, highest);
        along += weighted[k] * code;
        length += weights[k] * code * code;
      }
      // For these codes, least squares gives the scale, and what it takes off the error.
      const Lanes scale = along / length, gain = along * scale;
      const auto is_better = gain > best_gain;
      best_gain = is_better ? gain : best_gain;
      best_scale = is_better ? scale : best_scale;
      best_zero = is_better ? zero : best_zero;
    }
  }
  for (int lane = 0; lane < count; ++lane) {
    search.scales[first + lane] = best_scale[lane] * unit[lane];
    search.zeros[first + lane] = static_cast<uint8_t>(best_zero[lane]);
  }
}

[[gnu::always_inline]] inline void search_all(const Int4Search& search, int64_t groups) {
  for (int64_t first = 0; first < groups; first += kLanes)
    search_lanes(search, first, std::min<int64_t>(kLanes, groups - first));
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void search_with_avx2(const Int4Search& search, int64_t groups) {
  search_all(search, groups);
}
#endif

}  // namespace

void search_int4(const Int4Search& search, int64_t groups) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return search_with_avx2(search, groups);
#endif
  search_all(search, groups);
}

}  // namespace lowbit
