// Finds the scale and the zero point that round a group of weights to 4 bits with the least error.
#pragma once

#include <cstdint>

namespace lowbit {

constexpr int kSearchedGroup = 32;

struct Int4Search {
  const float* values;      // [groups, kSearchedGroup], row after row of a matrix.
  const float* importance;  // For each column of a row: what its squared error counts.
  int64_t groups_per_row;
  float* scales;  // One for each group.
  uint8_t* zeros;
};

// The result has the same bits on every processor.
void search_int4(const Int4Search& search, int64_t groups);

}  // namespace lowbit
