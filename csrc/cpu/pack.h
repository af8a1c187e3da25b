// The repack from codes that lie anywhere in some bytes into the layout of layout.h.
#pragma once

#include <vector>

#include "cpu/layout.h"

namespace lowbit {

// Some bits of every code. Those of [row, column] start at bit row_places[row] + places[column].
struct CodeField {
  const int64_t* places;
  int width;  // A field of an integer code lies within one byte.
};

struct UnpackedWeight {
  const uint8_t* codes;
  const int64_t* row_places;      // [rows]
  std::vector<CodeField> fields;  // A code's low bits first.
  uint8_t flip;                   // The bits of an integer code that are stored inverted.
  const int32_t* code_columns;    // [columns]: where each packed column comes from, or -1.
  const float* row_scales;        // [rows]
  const uint8_t* scales;          // [rows, groups] of scale_type.
  const uint8_t* zeros;           // [rows, groups], if has_zeros.
  const uint8_t* minimums;        // [rows, groups] of minimum_type.
  const uint16_t* outer;          // [outer levels, rows, slabs]
  const int16_t* indices;         // [rows, entries of a packed row], with a codebook.
};

// Writes all that follows the layout's header.
void pack(const UnpackedWeight& weight, const Layout& layout, uint8_t* panels);

// Gets new memory's pages from the system on all threads. Threads that write side by side would
// all wait for the same huge page.
void touch_pages(uint8_t* memory, int64_t bytes);

}  // namespace lowbit
