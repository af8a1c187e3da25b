// Putting one token's inputs into the order, and the precision, that a product reads.
#pragma once

#include <limits>

#include "cpu/kernel_table.h"
#include "cpu/simd/vector.h"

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

// Symmetric int8 with one scale a step. An infinity or a NaN makes the scale NaN or infinite,
// so it reaches the output as it would in floats.
inline void quantize_slab(const float* values, int count, int step, Int8Slab& slab) {
  constexpr float kLargestCode = 127.0f;
  constexpr float kSmallestPeak = std::numeric_limits<float>::min() * 128;
  for (int first = 0, index = 0; first < count; first += step, ++index) {
    const int end = std::min(count, first + step);
    Ints peak_bits{};  // As integers, NaNs sort above all magnitudes.
    for (int i = first; i < end; i += kLanes) {
      peak_bits = max(peak_bits, load<Ints>(values + i) & 0x7FFFFFFF);
    }
    const Floats peaks = Floats(peak_bits);
    const float peak =
        max_lane(peaks == peaks ? peaks : splat(std::numeric_limits<float>::infinity()));
    const bool usable = peak >= kSmallestPeak && peak <= std::numeric_limits<float>::max();
    const float inverse = kLargestCode / peak;
    Ints sum{};
    for (int i = first; i < end; i += kLanes) {
      const Ints codes = usable ? round_to_ints(load<Floats>(values + i) * inverse) : Ints{};
      store_i8(slab.codes + i, codes);
      sum += codes;
    }
    slab.steps[index] = {peak / kLargestCode, sum_lanes(sum)};
  }
}

inline void prepare(const PackedWeight& weight, const void* row, DType dtype,
                    const Activations& activations, int64_t token) {
  for (int64_t first = 0; first < weight.layout.columns; first += kSlabColumns) {
    const int count = std::min<int64_t>(kSlabColumns, weight.layout.columns - first);
    const int64_t index = first / kSlabColumns * activations.tokens + token;
    if (activations.int8) {
      alignas(kLineBytes) float values[kSlabColumns];
      gather_inputs(weight, row, dtype, first, count, values);
      quantize_slab(values, count, weight.layout.step,
                    static_cast<Int8Slab*>(activations.slabs)[index]);
    } else {
      gather_inputs(weight, row, dtype, first, count,
                    static_cast<FloatSlab*>(activations.slabs)[index].values);
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
