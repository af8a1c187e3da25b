// Compiled once per instruction set, with LOWBIT_ISA naming its namespace.
#include "cpu/simd/activations.h"
#include "cpu/simd/attention_tile.h"
#include "cpu/simd/delta_rule.h"
#include "cpu/simd/nonlinearity.h"
#include "cpu/simd/plain_product.h"
#include "cpu/simd/product.h"
#include "cpu/simd/row_kernels.h"
#include "cpu/simd/transposed_product.h"

namespace lowbit::LOWBIT_ISA {

extern const KernelTable table = {to_float,
                                  from_float,
                                  prepare,
                                  multiply,
                                  multiply_transposed,
                                  multiply_plain,
                                  decode_into<kSlabColumns>,
                                  activate,
                                  exponentiate,
                                  attend,
                                  merge_segments,
                                  widen_latent,
                                  score_keys,
                                  run_delta_rule,
                                  run_row};

}  // namespace lowbit::LOWBIT_ISA
