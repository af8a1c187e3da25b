// The kernels that take long to compile, and so each have a source file of their own.
// sets.cmake compiles those for each instruction set, which LOWBIT_ISA names.
#pragma once

#include "cpu/kernel_table.h"

// A product adds to sums[token][kBlockRows], which starts as zeros.
namespace lowbit::LOWBIT_ISA {

// Returns false if it has no tile for this weight and so many tokens.
bool stream_int8(const PackedWeight& weight, const Activations& activations,
                 const ProductBlock& block, float* sums);
void multiply_int8(const PackedWeight& weight, const Activations& activations,
                   const ProductBlock& block, float* sums);

}  // namespace lowbit::LOWBIT_ISA

// These use no integer dot product, so a set that adds only that takes them from another.
namespace lowbit::LOWBIT_FLOAT_ISA {

void multiply_floats(const PackedWeight& weight, const Activations& activations,
                     const ProductBlock& block, float* sums);
void multiply_transposed(const PackedWeight& weight, int64_t slab, const Rows& x, int tokens,
                         float* sums);
void decode(const PackedWeight& weight, int64_t panel, int64_t slab, float* values);
void attend(const Attention& attention, const AttentionTile& tile);

}  // namespace lowbit::LOWBIT_FLOAT_ISA
