// Putting one token's inputs into the order, and the precision, that a product reads.
#pragma once

#include <climits>
#include <limits>

#include "cpu/kernel_table.h"
#include "cpu/simd/codecs.h"
#include "cpu/simd/outlier_search.h"

namespace lowbit::LOWBIT_ISA {

constexpr int kLargestCode = 127;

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

// How the inputs of one weight are rounded.
struct Rounding {
  int start_factor = 1;  // What Int8Slab::starts is, as a multiple of the sum of a group's codes.
  bool limits_pairs = false;
  bool has_integer_scales;
  int above_zero, below_zero;  // How far a code may be from the zero point.

  explicit Rounding(const Layout& layout)
      : has_integer_scales(layout.has_integer_scales()),
        above_zero(std::max(0, (1 << layout.value_bits) - 1 - layout.zero)),
        below_zero(layout.zero) {
    with_codec(layout, [&]<class Codec>(Codec) {
      if constexpr (Codec::kInteger) {
        using Sum = DotSum<Codec::kValueBits, kQuadsPerChunk>;
        if (!layout.has_zeros) start_factor = Sum::kBias - layout.zero;
        limits_pairs = requires { requires Sum::kLimitsPairs; };
      }
    });
  }
};

// As integers, NaNs sort above all magnitudes.
LOWBIT_INLINE Ints magnitude_bits(Floats values) { return Ints(values) & 0x7FFFFFFF; }

inline float peak_of(const float* values, int count) {
  Ints peaks{};
  for (int i = 0; i < count; i += kLanes) {
    peaks = max(peaks, magnitude_bits(load<Floats>(values + i)));
  }
  return std::bit_cast<float>(largest_lane(peaks));
}

// The largest code for a span's peak, at which no pair's codes add up to more than 128.
inline int largest_code_for_pairs(const float* values, int count, float peak) {
  Ints peaks{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Ints a = load<Ints>(values + i), b = load<Ints>(values + i + kLanes);
    const Floats means = Floats(every_other<0>(a, b)) / 2 + Floats(every_other<1>(a, b)) / 2;
    peaks = max(peaks, magnitude_bits(means));
  }
  const float code = 63.999f * (peak / std::bit_cast<float>(largest_lane(peaks)));
  return code < kLargestCode ? int(code) : kLargestCode;
}

// Returns the most that a group's dot product can be, if the weight has integer scales.
template <int GroupSize>
int round_slab(const float* values, const float* inverses, const Rounding& rounding,
               Int8Slab& slab) {
  constexpr int kGroups = kSlabColumns / GroupSize, kAtOnce = std::min(kGroups, kLanes);
  const auto add = [](Ints a, Ints b) { return a + b; };
  Ints largest_dots{};
  for (int first = 0; first < kGroups; first += kAtOnce) {
    // A lane's high half adds up the positive codes, and its low half the negative ones.
    Ints sums[kLanes] = {};
    LOWBIT_UNROLL for (int s = 0; s < kAtOnce; ++s) {
      LOWBIT_UNROLL for (int i = 0; i < GroupSize; i += kLanes) {
        const int column = (first + s) * GroupSize + i;
        const Floats scaled = load<Floats>(values + column) * inverses[column / kSpanColumns];
        const Ints codes = scaled == scaled ? round_to_ints(scaled) : Ints{};
        store_i8(slab.codes + column, codes);
        sums[s] += max(codes << 16, -codes);
      }
    }
    const Ints both = fold_lanes(sums, add), positive = both >> 16, negative = both & 0xFFFF;
    store_u16(slab.code_sums + first, (positive - negative) & 0xFFFF);
    store(slab.starts + first, (positive - negative) * rounding.start_factor);
    const int above = rounding.above_zero, below = rounding.below_zero;
    largest_dots = max(largest_dots, max(positive * above + negative * below,
                                         positive * below + negative * above));
  }
  return rounding.has_integer_scales ? largest_lane(largest_dots) : 0;
}

// Symmetric int8 with one scale a span. An infinity or a NaN makes the scale NaN or infinite, so
// it reaches the output as it would in floats.
inline void quantize_slab(const float* values, int group_size, const Rounding& rounding,
                          Int8Slab& slab) {
  constexpr float kSmallestPeak = std::numeric_limits<float>::min() * 128;
  constexpr int kSpans = kSlabColumns / kSpanColumns;
  float peaks[kSpans], inverses[kSpans];
  int largest[kSpans];
  for (int span = 0; span < kSpans; ++span) {
    const float* own = values + span * kSpanColumns;
    peaks[span] = rounding.has_integer_scales && span > 0
                      ? peaks[0]
                      : peak_of(own, rounding.has_integer_scales ? kSlabColumns : kSpanColumns);
    largest[span] = rounding.limits_pairs ? largest_code_for_pairs(own, kSpanColumns, peaks[span])
                                          : kLargestCode;
  }
  // An integer scale multiplies 16 bits of a dot product. Only inputs that are nearly all as large
  // as their peak could pass that, and they are rounded again, more coarsely.
  for (int dot = INT_MAX; dot > INT16_MAX;) {
    for (int span = 0; span < kSpans; ++span) {
      if (dot != INT_MAX) largest[span] = largest[span] * INT16_MAX / dot;
      inverses[span] = peaks[span] >= kSmallestPeak ? largest[span] / peaks[span] : 0;
      slab.scales[span] = peaks[span] / largest[span];
    }
    with_group_size(group_size,
                    [&](auto size) { dot = round_slab<size>(values, inverses, rounding, slab); });
  }
}

inline void add_up_groups(int group_size, Int8Slab& slab) {
  for (int group = 0; group < kSlabColumns / group_size; ++group) {
    slab.sums[group] = slab.scales[group * group_size / kSpanColumns] * slab.code_sums[group];
  }
  for (int i = 0; i < slab.outlier_count; ++i) {
    slab.sums[slab.outliers.columns[i] / group_size] += slab.outliers.values[i];
  }
}

inline void prepare(const PackedWeight& weight, const void* row, DType dtype,
                    const Activations& activations, int64_t token) {
  const Layout& layout = weight.layout;
  const Rounding rounding(layout);
  const float limit = activations.int8 ? outlier_limit(row, dtype, layout.inputs) : 0;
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
    values = take_outliers(values, limit, gathered, slab);
    quantize_slab(values, layout.group_size, rounding, slab);
    if (!rounding.has_integer_scales) add_up_groups(layout.group_size, slab);
  }
}

}  // namespace lowbit::LOWBIT_ISA
