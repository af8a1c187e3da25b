// int4 that is stored plainly, two codes to a byte, rather than packed for a product.
#pragma once

#include "common.h"

namespace lowbit {

struct Nibbles {
  const uint8_t* codes;  // [experts][rows][columns / 2], low nibble first.
  Rows scales;           // [experts * rows][groups]
  const uint8_t* zeros;  // [experts][ceil(rows / 2)][groups], low nibble first; or null for 8.
  bool is_signed;        // Two's complement, with no zero point.
  int64_t experts;
  int64_t rows;
  int64_t columns;
  int64_t groups;  // Divides columns.
};

}  // namespace lowbit
