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

  // `scales` are those of this group, for the rows of `vector`.
  LOWBIT_INLINE Floats add(int vector, Floats scales, Floats totals) const {
    const int panel = slab.panel_of(vector), lane = slab.lane_of(vector);
    const Ints codes = Codec::column(slab.codes[panel], column, lane, slab.table);
    const Ints zeros = slab.has_zeros ? slab.stored_zeros(group, panel, lane) : splat(slab.zero);
    return fma(to_floats(codes - zeros) * scales, value, totals);
  }
};

template <class Codec>
__attribute__((noinline)) void add_outliers(const WeightSlab& slab, const FlatScales& scales,
                                            const Int8Slab* x, int tokens, float* __restrict sums) {
  // One list for all the tokens, since the end of each token's own would be a mispredicted branch.
  constexpr int kRoom = 16;
  static_assert(kMaxOutliers <= kRoom);
  using Places = uint16_t __attribute__((vector_size(kRoom * 2)));
  Places own_places = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  uint16_t places[kBlockTokens * kRoom];
  int count = 0;
  for (int token = 0; token < tokens; count += x[token++].outliers.count, own_places += kRoom) {
    std::memcpy(places + count, &own_places, sizeof(Places));
  }
  for (int i = 0; i < count; ++i) {
    const int token = places[i] / kRoom;
    const Outlier<Codec> outlier(slab, x[token].outliers, places[i] % kRoom);
    repeat<kBlockRows / kLanes>([&](int v) __attribute__((always_inline)) {
      float* own = sums + token * kBlockRows + v * kLanes;
      store(own, outlier.add(v, scales.at(outlier.group, v), load<Floats>(own)));
    });
  }
}

}  // namespace lowbit::LOWBIT_ISA
