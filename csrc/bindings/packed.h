// A packed weight as operators receive it: a uint8 tensor and the fields of its Layout.
#pragma once

#include "bindings/codebooks.h"
#include "bindings/tensors.h"
#include "cpu/layout.h"

namespace lowbit {

using LayoutFields = std::vector<int64_t>;
constexpr size_t kLayoutFields = 12;

inline Layout as_layout(const LayoutFields& fields) {
  require(fields.size() == kLayoutFields, "layout must have ", kLayoutFields, " fields, not ",
          fields.size());
  auto next = fields.begin();
  const auto field = [&](const char* name, int64_t low, int64_t high) {
    require(low <= *next && *next <= high, "layout's ", name, " is ", *next, ", outside ", low,
            " to ", high);
    return *next++;
  };
  const Layout layout{field("rows", 1, kMaxSize),
                      field("inputs", 1, kMaxSize),
                      field("columns", 1, kMaxSize),
                      Code(field("code", 0, int(Code::kFloatTable))),
                      int(field("value_bits", 2, 8)),
                      int(field("group_size", kMinGroupSize, kMaxGroupSize)),
                      ScaleType(field("scale_type", 0, int(ScaleType::kLowNibble))),
                      bool(field("has_zeros", 0, 1)),
                      int(field("zero", 0, 255)),
                      bool(field("has_column_map", 0, 1)),
                      ScaleType(field("minimum_type", 0, int(ScaleType::kHighNibble))),
                      Codebooks::find(*next)};
  require(layout.columns % kChunkColumns == 0 && kMaxGroupSize % layout.group_size == 0 &&
              (layout.has_column_map || layout.inputs <= layout.columns),
          "layout's columns, inputs and group_size do not fit together");
  const bool has_two_levels = is_inner(layout.scale_type);
  require(has_two_levels ? !layout.has_zeros : !is_inner(layout.minimum_type),
          "layout's scales, minimums and zero points do not fit together");
  const bool is_odd = layout.scale_type == ScaleType::kOddNibble;
  require(is_odd ? layout.minimum_type == ScaleType::kNone
                 : layout.minimum_type != ScaleType::kOddNibble,
          "layout's odd scales take no minimums");
  require(!layout.codebook.entries || layout.code == Code::kTable,
          "layout's codebook needs a table");
  return layout;
}

inline uint8_t* packed_bytes(const Tensor& packed, const Layout& layout) {
  return as_array<uint8_t>(packed, "packed", ScalarType::Byte, layout.bytes());
}

inline PackedWeight as_weight(const Tensor& packed, const LayoutFields& fields) {
  const Layout layout = as_layout(fields);
  return {layout, packed_bytes(packed, layout)};
}

inline Rows as_bias(const OptionalTensor& bias, const Layout& layout) {
  if (!bias) return {};
  return {as_array<void>(*bias, "bias", bias->scalar_type(), layout.rows),
          float_dtype(*bias, "bias")};
}

}  // namespace lowbit
