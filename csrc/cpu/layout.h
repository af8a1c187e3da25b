// How a weight lies in memory on a CPU.
//
//   [value table, 64 bytes] [input column of each packed column, int32, if has_column_map]
//   then for each panel of 16 rows:
//     for each slab of 256 columns:
//       for each group: [16 scales] [16 minimums, if any] [16 zero points, if has_zeros]
//       if those are inner levels: [16 fp16 outer scales] [16 fp16 outer minimums, if any]
//       [padding to 64 bytes] [codes]
//     [16 fp32 row scales]
//
// So a product reads a panel strictly in order. With the scales set apart, the hardware lost the
// stream at every jump, and a third of the bandwidth.
//
// A group is a run of columns that share a scale. Float codes are stored column by column, and
// those of one byte in pairs of columns, so that shifts can widen them without a shuffle. Codes
// for a table of floats take 16 bits for each four columns of a row.
// Integer codes are stored in chunks of 32 columns. A chunk is eight quads, and a quad is 4
// columns of each of the 16 rows in turn, which is what a dot-product instruction takes. A code
// narrower than a byte is split into planes of 4, 2 and 1 bits, low bits first; a plane of width
// w fills w lines of 64 bytes, with 8 / w quads to a line.
//
// With a codebook, a chunk stands for the four lines of 4-bit codes for a table. An octet is the
// eight columns that a row has in one line, and is one entry of the codebook, or two. The chunk is:
//   [octet][entry][row]: a byte with the low bits of its index
//   [byte][row]: the row's high bits, of its first octet's first entry first
//   if has_signs: a line of [row] words. A code's sign is in its nibble, at the bit of its octet.
#pragma once

#include <algorithm>

#include "common.h"

namespace lowbit {

constexpr int kPanelRows = 16;
constexpr int kSlabColumns = 256;
constexpr int kChunkColumns = 32;
constexpr int kQuadsPerChunk = 8;
constexpr int kLineBytes = 64;
constexpr int kTableEntries = 16;
constexpr int kMinGroupSize = 16;
constexpr int kMaxGroupSize = 128;
constexpr int kMaxSlabGroups = kSlabColumns / kMinGroupSize;
constexpr int kMaxIntegerScaledBits = 6;
constexpr int kOuterBytes = kPanelRows * 2;

enum class Code { kInteger, kTable, kE4M3, kE5M2, kF16, kBF16, kF32, kFloatTable };
// From kI8 on they are inner levels. The two nibbles are a scale and a minimum in one byte.
// kOddNibble is an odd scale below 32, stored as its half, two rows to a byte.
enum class ScaleType {
  kNone,
  kE4M3,
  kE8M0,
  kF16,
  kBF16,
  kF32,
  kI8,
  kOddNibble,
  kLowNibble,
  kHighNibble
};

constexpr bool is_inner(ScaleType type) { return type >= ScaleType::kI8; }

// Before packing, for kOddNibble.
constexpr int bytes_of(ScaleType type) {
  constexpr int kBytes[] = {0, 1, 1, 2, 2, 4, 1, 1, 1, 0};
  return kBytes[int(type)];
}

// Where a bit plane lies in a code (shift), which is also its first line in a chunk.
constexpr int plane_shift(int bits, int width) { return bits & ~(2 * width - 1); }

struct Codebook {
  const uint32_t* entries = nullptr;  // 256 << high_bits of them, each as a row's word of a line.
  int high_bits = 0;
  bool has_halves = false;  // An entry is four codes, in the low nibbles.
  bool has_signs = false;   // They are the top bits of the codes.
  // If every entry fits 16 bits: the first byte of each, and then the second. See `narrowed`.
  const uint8_t* narrow_entries = nullptr;
  int narrow_count = 0;  // 256, 512 or 1,024.

  // Byte j of a word has two codes of 2 bits, or one of 4. Bytes 0 and 1 share one, as do 2 and 3.
  uint32_t narrowed(uint32_t entry) const {
    return (entry & 0xFF00FF) | (entry >> 8 & 0xFF00FF) << (has_halves ? 4 : 2);
  }
  bool is_narrow(uint32_t entry) const { return !(entry & (has_halves ? 0xF0F0F0F0 : 0xCCCCCCCC)); }

  int parts() const { return 1 + has_halves; }
  int high_bytes() const { return parts() * high_bits / 2; }
  int chunk_bytes() const { return (parts() + has_signs) * kLineBytes + high_bytes() * kPanelRows; }
};

struct Layout {
  int64_t rows;
  int64_t inputs;
  int64_t columns;  // After padding: a multiple of kChunkColumns.
  Code code;
  int value_bits;  // Of an integer code, or of the entries of the table.
  int group_size;  // 16, 32, 64 or 128. The last group may be cut short.
  ScaleType scale_type;
  bool has_zeros;
  int zero;  // The zero point of the whole weight, unless has_zeros.
  bool has_column_map;
  ScaleType minimum_type;
  Codebook codebook = {};

  bool is_integer() const { return code == Code::kInteger || code == Code::kTable; }

  // Whether a product applies the inner scales and minimums as integers, as it does for K-quants.
  bool has_integer_scales() const {
    return code == Code::kInteger && value_bits <= kMaxIntegerScaledBits &&
           group_size <= kChunkColumns && is_inner(scale_type) &&
           (minimum_type == ScaleType::kNone || is_inner(minimum_type));
  }

  int code_bits() const {
    switch (code) {
      case Code::kInteger: return value_bits;
      case Code::kTable:
      case Code::kFloatTable: return 4;
      case Code::kE4M3:
      case Code::kE5M2: return 8;
      case Code::kF32: return 32;
      default: return 16;
    }
  }

  int table_bytes() const {
    return kTableEntries * (code == Code::kTable ? 1 : code == Code::kFloatTable ? 4 : 0);
  }

  int64_t panels() const { return ceil_div(rows, kPanelRows); }
  int64_t groups() const { return ceil_div(columns, group_size); }
  int group_bytes() const {
    if (scale_type == ScaleType::kOddNibble) return kPanelRows / 2;
    return kPanelRows * (bytes_of(scale_type) + bytes_of(minimum_type) + has_zeros);
  }
  int outer_levels() const { return is_inner(scale_type) + is_inner(minimum_type); }
  int slab_groups() const {  // Every task asks, and a division shows in those of small experts.
    return (std::min<int64_t>(columns, kSlabColumns) + group_size - 1) >> __builtin_ctz(group_size);
  }
  int outer_offset() const { return slab_groups() * group_bytes(); }
  int chunk_bytes() const {
    return codebook.entries ? codebook.chunk_bytes() : kChunkColumns * kPanelRows * code_bits() / 8;
  }

  int64_t header_bytes() const { return kLineBytes + (has_column_map ? columns * 4 : 0); }
  int slab_groups_bytes() const {
    // A codebook's chunks do not keep to lines anyway.
    return round_up(outer_offset() + outer_levels() * kOuterBytes,
                    codebook.entries ? 8 : kLineBytes);
  }
  int slab_bytes() const {
    return slab_groups_bytes() + kSlabColumns / kChunkColumns * chunk_bytes();
  }
  int64_t row_scales_offset() const {
    return ceil_div(columns, kSlabColumns) * slab_groups_bytes() +
           columns / kChunkColumns * chunk_bytes();
  }
  int64_t panel_bytes() const { return row_scales_offset() + kPanelRows * sizeof(float); }
  int64_t panel_offset(int64_t panel) const { return header_bytes() + panel * panel_bytes(); }
  int64_t bytes() const { return panel_offset(panels()); }
};

struct PackedWeight {
  Layout layout;
  const uint8_t* data;

  const uint8_t* table() const { return data; }
  const uint8_t* panel(int64_t index) const { return data + layout.panel_offset(index); }
  const uint8_t* row_scales(int64_t index) const {
    return panel(index) + layout.row_scales_offset();
  }

  // The input column that a packed column multiplies, or -1 for padding.
  int64_t input_of(int64_t column) const {
    const int64_t input =
        layout.has_column_map ? load<int32_t>(data + kLineBytes + column * 4) : column;
    return input >= 0 && input < layout.inputs ? input : -1;
  }
};

}  // namespace lowbit
