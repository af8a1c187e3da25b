// Weights back to floats. Inputs that no packed column multiplies come out as zero.
#pragma once

#include "cpu/layout.h"
#include "plain_int4.h"

namespace lowbit {

void dequantize(const PackedWeight& weight, const Rows& out);
void dequantize_nibbles(const Nibbles& weight, const Rows& out);

// Row i of `out` is row ids[i] of the weight. The caller has checked the ids.
void embedding(const PackedWeight& weight, const int64_t* ids, int64_t count, const Rows& out);

// Puts a value for each of a slab's packed columns in its input's place, in one row of `out`.
void write_slab(const PackedWeight& weight, int64_t slab, const float* values, const Rows& out,
                int64_t row);
// Comes before that, since a column map may leave inputs out.
void clear_unmapped(const PackedWeight& weight, const Rows& out, int64_t row);

}  // namespace lowbit
