// The repack from one code per element into the layout of layout.h.
#pragma once

#include "cpu/layout.h"

namespace lowbit {

struct UnpackedWeight {
  const uint8_t* codes;  // [rows, any], a byte to an integer code.
  int64_t row_stride;    // In bytes, as is the next.
  int64_t column_stride;
  const int32_t* code_columns;   // [columns]: where each packed column comes from, or -1.
  const int32_t* input_columns;  // [columns], if has_column_map.
  const uint8_t* table;          // [Layout::table_bytes()]
  const float* row_scales;       // [rows]
  const uint8_t* scales;         // [rows, groups] of scale_type.
  const uint8_t* zeros;          // [rows, groups], if has_zeros.
  const uint8_t* minimums;       // [rows, groups] of minimum_type.
  const uint16_t* outer;         // [outer levels, rows, slabs]
  const int16_t* indices;        // [rows, entries of a packed row], with a codebook.
};

// Writes all layout.bytes() bytes of `packed`.
void pack(const UnpackedWeight& weight, const Layout& layout, uint8_t* packed);

}  // namespace lowbit
