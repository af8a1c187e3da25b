// int4 weights in tensor-core order, and the kernels on them.
//
// A word holds 8 consecutive columns of one row: the even ones in its low half and the odd ones in
// its high half, so one shift and one mask yield two neighbours as 16-bit floats. Words are stored
// as [panel of 32 rows][word][row in the panel]. Scales, zero points and minimums are stored as
// [step][padded row].
#pragma once

#include "cuda/launch.h"
#include "plain_int4.h"

namespace lowbit::cuda {

constexpr int kPanelRows = 32;
constexpr int kWordColumns = 8;
constexpr int kStageColumns = 128;  // Packed columns are a multiple of this.
constexpr int kBlockRows = 128;
constexpr int64_t kAbsent = -1;

constexpr int shift_of(int column) { return column / 2 * 4 + column % 2 * 16; }

// Its values are (code - zero) * scale + minimum.
struct Int4Weight {
  const uint8_t* data;
  int64_t codes, scales, zeros, minimums;  // Offsets into data. The last two may be kAbsent.
  // Or kAbsent. With one of these, which is fp16 [stage][padded row], the level it multiplies is
  // int8.
  int64_t outer_scales, outer_minimums;
  DType scale_type, minimum_type;
  int rows, padded_rows, columns;
  int step;  // Columns with one scale: 32, 64 or 128.
  int zero;  // Where zeros are absent. No zero point is over 128.

  constexpr int scale_bytes() const { return outer_scales == kAbsent ? size_of(scale_type) : 1; }
  constexpr int minimum_bytes() const {
    return outer_minimums == kAbsent ? size_of(minimum_type) : 1;
  }
};

struct Repack {
  const uint8_t* codes;  // One to a byte.
  int64_t row_stride, column_stride;
  int rows, columns;
  const int32_t* sources;  // For each packed column, a column of codes, or -1 for padding.
  int padded_rows, packed_columns;
  uint32_t* words;
};

// Which expert multiplies which rows. A route is a token's choice of an expert, and a row of out.
struct Routes {
  const int32_t* slots = nullptr;  // [tiles][tokens a tile]: a route, or -1. Null if dense.
  const int32_t* experts;          // [tiles]: an expert, or -1.
  const int64_t* table;            // [expert_count][2]: an offset into data, and a layout's index.
  int expert_count;
  int64_t last_offset;  // At which a whole weight still fits in data.
  int layout;           // Experts of other layouts are left to other calls.
  int per_input = 1;    // Consecutive routes that share a row of x.
};

struct Int4Product {
  Int4Weight weight;
  Rows x;      // fp16 or bf16. Each row is aligned to 16 bytes.
  int inputs;  // A multiple of 8. Columns past it count as zeros.
  Rows bias;
  Rows out;
  int tokens;       // Rows of out.
  int tile_tokens;  // 8, 16, 32 or 64.
  int tiles;
  int splits;       // Of the columns, among blocks.
  float* partials;  // [splits][tokens][padded rows], if there are several splits.
  Routes routes;
};

void repack(const Repack& job, Stream stream);
// Writes [rows][columns]. The first row begins a panel.
void dequantize(const Int4Weight& weight, int first_row, int rows, const Rows& out, Stream stream);
void dequantize(const Nibbles& weight, const Rows& out, Stream stream);
void multiply(const Int4Product& product, Stream stream);

}  // namespace lowbit::cuda
