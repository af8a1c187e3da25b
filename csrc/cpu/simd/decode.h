// Decodes any weight packed as in layout.h. Tile: one slab of one panel, as fp32 [row][column].
#pragma once

#include "cpu/simd/slab_factors.h"
#include "cpu/simd/vectors.h"

namespace lowbit::LOWBIT_ISA {

// With a smaller Width, each run of so many columns is a matrix of its own, StripSize after the
// last.
template <int Width, int StripSize = 0>
void decode_into(const PackedWeight& weight, int64_t panel, int64_t index, float* values) {
  WeightSlab slab(weight, {panel, 0, 1});
  slab.skip(index);
  slab.columns = std::min<int64_t>(kSlabColumns, weight.layout.columns - index * kSlabColumns);
  alignas(kLineBytes) float codes[kSlabColumns][kPanelRows];
  with_codec(weight.layout, [&]<class Codec>(Codec) {
    with_plain_codes<Codec>(slab, weight.layout, [&](const WeightSlab& plain) {
      unpack_floats<Codec>(plain, 0, codes[0]);
    });
  });
  const FlatScales flat(slab, 1);
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    const Floats row_scales = load<Floats>(weight.row_scales(panel) + lane * sizeof(float));
    for (int first = 0; first < slab.columns; first += kMinGroupSize) {
      const Floats scales = flat.at(slab.groups_in(first), lane / kLanes);
      // Adding -0 changes nothing, not even the sign of a zero.
      const Floats minimums = slab.minimum_type == ScaleType::kNone
                                  ? -Floats{}
                                  : minimums_at(slab, slab.groups_in(first), 0, lane);
      for (int column = first; column < first + kMinGroupSize; column += kLanes) {
        Ints square[kLanes];
        LOWBIT_UNROLL for (int i = 0; i < kLanes; ++i) {
          const Floats code = load<Floats>(codes[column + i] + lane);
          square[i] = Ints(code * slab.unit * scales * row_scales + minimums);
        }
        transpose(square);
        LOWBIT_UNROLL for (int i = 0; i < kLanes; ++i) {
          store(values + column / Width * StripSize + (lane + i) * Width + column % Width,
                square[i]);
        }
      }
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
