// Putting one token's inputs into the order, and the precision, that a product reads.
#pragma once

#include <limits>

#include "cpu/kernel_table.h"
#include "cpu/simd/codecs.h"
#include "cpu/simd/outlier_search.h"

namespace lowbit::LOWBIT_ISA {

inline void gather_inputs(const PackedWeight& weight, const void* row, DType dtype, int64_t first,
                          int count, float* values) {
  const char* bytes = static_cast<const char*>(row);
  if (!weight.layout.has_column_map) {
    const int present = std::clamp<int64_t>(weight.layout.inputs - first, 0, count);
    to_float(bytes + first * size_of(dtype), dtype, present, values);
    std::fill(values + present, values + count, 0.0f);
    return;
  }
  char gathered[kSlabColumns * sizeof(float)];
  with_dtype(dtype, [&](auto type) {
    using Element = std::conditional_t<type == DType::kF32, uint32_t, uint16_t>;
    for (int i = 0; i < count; ++i) {
      const int64_t input = weight.input_of(first + i);
      store(gathered + i * sizeof(Element),
            input < 0 ? Element{0} : load<Element>(bytes + input * sizeof(Element)));
    }
  });
  to_float(gathered, dtype, count, values);
}

// Symmetric int8 with one scale a group. An infinity or a NaN makes the scale NaN or infinite,
// so it reaches the output as it would in floats.
template <int GroupSize>
void quantize_slab(const float* values, int start_factor, Int8Slab& slab) {
  constexpr float kLargestCode = 127.0f;
  constexpr float kSmallestPeak = std::numeric_limits<float>::min() * 128;
  constexpr int kGroups = kSlabColumns / GroupSize, kAtOnce = std::min(kGroups, kLanes);
  const auto larger = [](Ints a, Ints b) { return max(a, b); };
  for (int first = 0; first < kGroups; first += kAtOnce) {
    Ints peak_bits[kLanes] = {}, sums[kLanes] = {};  // As integers, NaNs sort above all magnitudes.
    LOWBIT_UNROLL for (int s = 0; s < kAtOnce; ++s) {
      LOWBIT_UNROLL for (int i = 0; i < GroupSize; i += kLanes) {
        peak_bits[s] =
            max(peak_bits[s], load<Ints>(values + (first + s) * GroupSize + i) & 0x7FFFFFFF);
      }
    }
    const Floats peaks = Floats(fold_lanes(peak_bits, larger));
    float inverses[kLanes];
    store(inverses, peaks >= kSmallestPeak ? kLargestCode / peaks : Floats{});
    LOWBIT_UNROLL for (int s = 0; s < kAtOnce; ++s) {
      LOWBIT_UNROLL for (int i = 0; i < GroupSize; i += kLanes) {
        const int column = (first + s) * GroupSize + i;
        const Floats scaled = load<Floats>(values + column) * inverses[s];
        const Ints codes = scaled == scaled ? round_to_ints(scaled) : Ints{};
        store_i8(slab.codes + column, codes);
        sums[s] += codes;
      }
    }
    const Ints totals = fold_lanes(sums, [](Ints a, Ints b) { return a + b; });
    const Floats scales = peaks / kLargestCode;
    store(slab.scales + first, scales);
    store(slab.sums + first, scales * to_floats(totals));
    store(slab.starts + first, totals * start_factor);
  }
  for (int i = 0; i < slab.outliers.count; ++i) {
    slab.sums[slab.outliers.columns[i] / GroupSize] += slab.outliers.values[i];
  }
}

// What Int8Slab::starts is, as a multiple of the sum of a group's codes.
inline int start_factor(const Layout& layout) {
  int factor = 1;
  with_codec(layout, [&]<class Codec>(Codec) {
    if constexpr (Codec::kInteger) {
      if (!layout.has_zeros)
        factor = DotSum<Codec::kValueBits, kQuadsPerChunk>::kBias - layout.zero;
    }
  });
  return factor;
}

inline void prepare(const PackedWeight& weight, const void* row, DType dtype,
                    const Activations& activations, int64_t token) {
  const Layout& layout = weight.layout;
  const int factor = start_factor(layout);
  const float limit =
      activations.int8 ? outlier_limit(row, dtype, layout.inputs, layout.group_size) : 0;
  for (int64_t first = 0; first < layout.columns; first += kSlabColumns) {
    const int count = std::min<int64_t>(kSlabColumns, layout.columns - first);
    const int64_t index = first / kSlabColumns * activations.tokens + token;
    if (!activations.int8) {
      gather_inputs(weight, row, dtype, first, count,
                    static_cast<FloatSlab*>(activations.slabs)[index].values);
      continue;
    }
    alignas(kLineBytes) float gathered[kSlabColumns];
    const float* values = gathered;
    if (dtype == DType::kF32 && !layout.has_column_map && first + kSlabColumns <= layout.inputs) {
      values = static_cast<const float*>(row) + first;
    } else {
      gather_inputs(weight, row, dtype, first, count, gathered);
      std::fill(gathered + count, gathered + kSlabColumns, 0.0f);
    }
    Int8Slab& slab = static_cast<Int8Slab*>(activations.slabs)[index];
    values = take_outliers(values, limit, gathered, slab.outliers);
    with_group_size(layout.group_size,
                    [&](auto size) { quantize_slab<size>(values, factor, slab); });
  }
}

}  // namespace lowbit::LOWBIT_ISA
