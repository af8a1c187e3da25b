// The part of an int8 product that stays in floats: each outlier times its column of the weight.
// It follows the slab's groups, in the same order for every tile.
#pragma once

#include "cpu/simd/slab_factors.h"

namespace lowbit::LOWBIT_ISA {

template <class Codec>
struct Outlier {
  const WeightSlab& slab;
  const unsigned column;
  const int group;
  const Floats value;

  LOWBIT_INLINE Outlier(const WeightSlab& slab, const Outliers& all, int index)
      : slab(slab),
        column(all.columns[index]),
        group(slab.groups_in(column)),
        value(splat(all.values[index])) {}

  // `scales` are those of this group, for the rows of `vector`. Only integer minimums are given:
  // the others multiply sums that hold the outliers too.
  LOWBIT_INLINE Floats add(int vector, Floats scales, Floats minimums, Floats totals) const {
    const int panel = slab.panel_of(vector), lane = slab.lane_of(vector);
    const Ints codes = Codec::column(slab.codes[panel], column, lane, slab.table);
    const Ints zeros = slab.has_zeros ? slab.stored_zeros(group, panel, lane) : splat(slab.zero);
    return fma(fma(to_floats(codes - zeros), scales, minimums), value, totals);
  }
};

// One list for all the tokens, since the end of each token's own would be a mispredicted branch.
struct OutlierList {
  static constexpr int kRoom = 16;
  static_assert(kMaxOutliers <= kRoom);
  uint16_t places[kBlockTokens * kRoom];  // Each is token * kRoom + index.
  int count = 0;

  LOWBIT_INLINE void add(const Int8Slab* x, int first, int tokens) {
    using Places = uint16_t __attribute__((vector_size(kRoom * 2)));
    constexpr Places kIndices = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    int end = count;
    for (int token = first; token < first + tokens; end += x[token++].outlier_count) {
      const Places own = kIndices + uint16_t(token * kRoom);
      std::memcpy(places + end, &own, sizeof(own));
    }
    count = end;
  }
};

template <class Codec>
__attribute__((noinline)) void add_outliers(const WeightSlab& slab, const Int8Factors& factors,
                                            const Int8Slab* x, const OutlierList& list,
                                            float* __restrict sums) {
  const bool has_minimums = slab.has_integer_minimums();
  for (int i = 0; i < list.count; ++i) {
    const int token = list.places[i] / list.kRoom;
    const Outlier<Codec> outlier(slab, x[token].outliers, list.places[i] % list.kRoom);
    repeat<kBlockRows / kLanes>([&](int v) __attribute__((always_inline)) {
      float* own = sums + token * kBlockRows + v * kLanes;
      const Floats minimums = has_minimums ? factors.minimums[outlier.group][v] : Floats{};
      store(own, outlier.add(v, factors.at(outlier.group, v), minimums, load<Floats>(own)));
    });
  }
}

}  // namespace lowbit::LOWBIT_ISA
