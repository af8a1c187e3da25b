// e4m3 weights with a scale for each 128x128 block, times activations with one for each 1x128.
#pragma once

#include "common.h"
#include "cuda/launch.h"

namespace lowbit::cuda {

constexpr int kFp8Block = 128;
constexpr int kFp8TokenMultiple = 4;  // The copy engine reads scales in rows of 16 bytes.

struct BlockQuantization {
  Rows x;      // fp16 or bf16. Each row is aligned to 16 bytes.
  int inputs;  // A multiple of 8. Columns past it, and tokens past `tokens`, count as zeros.
  int tokens, padded_tokens, columns;
  uint8_t* codes;  // [padded tokens][columns]
  float* scales;   // [columns / 128][padded tokens]
};

struct BlockFp8Product {
  const uint8_t* x;
  const float* x_scales;       // As BlockQuantization writes them.
  const uint8_t* weight;       // [rows][columns]
  const float* weight_scales;  // [columns / 128][ceil(rows / 128)]
  void* out;                   // [tokens][rows]
  int tokens, rows, columns;
  int device, multiprocessors;
};

void quantize(const BlockQuantization& job, Stream stream);

// With few tokens the weight is the GEMM's first operand, since that one's tile cannot be short.
template <DType kOut, bool kIsSwapped>
void multiply_blocks(const BlockFp8Product& product, Stream stream);

}  // namespace lowbit::cuda
