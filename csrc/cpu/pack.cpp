#include "cpu/pack.h"

#include <algorithm>

#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Transposed codes (AWQ, GPTQ) have 64 rows to a cache line, so a task takes as many.
constexpr int kPanelsPerTask = 4;

// One chunk of one panel, before packing. Rows past `rows` and padding columns stay zero.
struct ChunkSource {
  const uint8_t* codes;
  int rows;
  int64_t row_stride;
  int64_t column_stride;
  const int32_t* code_columns;

  bool is_adjacent() const {
    bool in_order = column_stride == 1 && code_columns[0] >= 0;
    for (int i = 0; i < kChunkColumns; ++i)
      in_order &= code_columns[i] == int64_t{code_columns[0]} + i;
    return in_order;
  }

  // As [column / Run][row][column % Run].
  template <class Element, int Run>
  void copy_to(void* to) const {
    for (int column = 0; column < kChunkColumns; ++column) {
      if (code_columns[column] < 0) continue;
      const uint8_t* from = codes + code_columns[column] * column_stride;
      for (int row = 0; row < rows; ++row) {
        const int place = (column / Run * kPanelRows + row) * Run + column % Run;
        static_cast<Element*>(to)[place] = load<Element>(from + row * row_stride);
      }
    }
  }
};

void pack_integer_chunk(const ChunkSource& source, int bits, uint8_t* chunk) {
  uint8_t quads[kQuadsPerChunk][kLineBytes] = {};
  if (source.is_adjacent()) {
    for (int row = 0; row < source.rows; ++row) {
      const uint8_t* from = source.codes + row * source.row_stride + source.code_columns[0];
      for (int quad = 0; quad < kQuadsPerChunk; ++quad)
        std::memcpy(quads[quad] + row * 4, from + quad * 4, 4);
    }
  } else {
    source.copy_to<uint8_t, 4>(quads);
  }
  for (int width : {8, 4, 2, 1}) {
    if (!(bits & width)) continue;
    const int shift = plane_shift(bits, width);
    const int quads_per_line = 8 / width;
    const uint64_t mask = 0x0101010101010101 * ((uint64_t{1} << width) - 1);
    for (int quad = 0; quad < kQuadsPerChunk; ++quad) {
      uint8_t* line = chunk + (shift + quad / quads_per_line) * kLineBytes;
      for (int byte = 0; byte < kLineBytes; byte += 8) {
        const uint64_t fields = load<uint64_t>(quads[quad] + byte) >> shift & mask;
        store(line + byte, load<uint64_t>(line + byte) | fields << quad % quads_per_line * width);
      }
    }
  }
}

void pack_float_chunk(const ChunkSource& source, int bits, uint8_t* chunk) {
  if (bits == 4) {
    uint8_t codes[kChunkColumns * kPanelRows] = {};
    source.copy_to<uint8_t, 4>(codes);
    for (size_t i = 0; i < sizeof(codes); i += 2)
      chunk[i / 2] = (codes[i] & 15) | codes[i + 1] << 4;
  }
  if (bits == 8) source.copy_to<uint8_t, 2>(chunk);
  if (bits == 16) source.copy_to<uint16_t, 1>(chunk);
  if (bits == 32) source.copy_to<uint32_t, 1>(chunk);
}

// `indices` are those of the chunk's first row, and `stride` leads to the next row's.
void pack_vector_chunk(const ChunkSource& source, const Codebook& book, const int16_t* indices,
                       int64_t stride, uint8_t* chunk) {
  uint8_t* const highs = chunk + book.parts() * kLineBytes;
  for (int row = 0; row < source.rows; ++row, indices += stride) {
    uint32_t high = 0;
    for (int i = 0; i < 4 * book.parts(); ++i) {
      chunk[i * kPanelRows + row] = uint8_t(indices[i]);
      high |= (indices[i] >> 8 & ((1 << book.high_bits) - 1)) << i * book.high_bits;
    }
    for (int byte = 0; byte < book.high_bytes(); ++byte) {
      highs[byte * kPanelRows + row] = high >> 8 * byte;
    }
  }
  if (!book.has_signs) return;
  uint8_t lines[4 * kLineBytes] = {};
  pack_integer_chunk(source, 4, lines);
  for (int byte = 0; byte < kLineBytes; ++byte) {
    uint8_t& signs = highs[book.high_bytes() * kPanelRows + byte];
    for (int octet = 0; octet < 4; ++octet) {
      signs |= (lines[octet * kLineBytes + byte] & 0x88) >> (3 - octet);
    }
  }
}

void pack_scales(const UnpackedWeight& weight, const Layout& layout, int64_t first_row, int rows,
                 uint8_t* panel) {
  std::memcpy(panel + layout.row_scales_offset(), weight.row_scales + first_row,
              rows * sizeof(float));
  const int64_t groups = layout.groups(), slabs = ceil_div(layout.columns, kSlabColumns);
  const int per_slab = kSlabColumns / layout.group_size;
  const auto gather = [&](const void* grid, int bytes, int64_t count, int64_t index, uint8_t* to) {
    for (int row = 0; row < rows; ++row) {
      const int64_t from = ((first_row + row) * count + index) * bytes;
      for (int i = 0; i < bytes; ++i)
        to[row * bytes + i] = static_cast<const uint8_t*>(grid)[from + i];
    }
    return to + kPanelRows * bytes;
  };
  for (int64_t group = 0; group < groups; ++group) {
    uint8_t* to =
        panel + group / per_slab * layout.slab_bytes() + group % per_slab * layout.group_bytes();
    if (layout.scale_type == ScaleType::kOddNibble) {
      for (int row = 0; row < rows; ++row) {
        to[row / 2] |= (weight.scales[(first_row + row) * groups + group] >> 1 & 15) << row % 2 * 4;
      }
      continue;
    }
    to = gather(weight.scales, bytes_of(layout.scale_type), groups, group, to);
    to = gather(weight.minimums, bytes_of(layout.minimum_type), groups, group, to);
    gather(weight.zeros, layout.has_zeros, groups, group, to);
  }
  for (int64_t slab = 0; slab < slabs; ++slab) {
    uint8_t* to = panel + slab * layout.slab_bytes() + layout.outer_offset();
    for (int level = 0; level < layout.outer_levels(); ++level) {
      to = gather(weight.outer + level * layout.rows * slabs, 2, slabs, slab, to);
    }
  }
}

void pack_panel(const UnpackedWeight& weight, const Layout& layout, int64_t index, uint8_t* panel) {
  const int64_t first_row = index * kPanelRows;
  const int rows = std::min<int64_t>(kPanelRows, layout.rows - first_row);
  std::memset(panel, 0, layout.panel_bytes());
  pack_scales(weight, layout, first_row, rows, panel);
  const auto pack_chunk = layout.is_integer() ? pack_integer_chunk : pack_float_chunk;
  uint8_t* chunk = panel;
  for (int64_t column = 0; column < layout.columns; column += kChunkColumns) {
    if (column % kSlabColumns == 0) chunk += layout.slab_groups_bytes();
    const ChunkSource source{weight.codes + first_row * weight.row_stride, rows, weight.row_stride,
                             weight.column_stride, weight.code_columns + column};
    if (const Codebook& book = layout.codebook; book.entries) {
      const int64_t first = (first_row * layout.columns + column) / 8 * book.parts();
      pack_vector_chunk(source, book, weight.indices + first, layout.columns / 8 * book.parts(),
                        chunk);
    } else {
      pack_chunk(source, layout.code_bits(), chunk);
    }
    chunk += layout.chunk_bytes();
  }
}

}  // namespace

void pack(const UnpackedWeight& weight, const Layout& layout, uint8_t* packed) {
  std::memset(packed, 0, kLineBytes);
  std::copy_n(weight.table, layout.table_bytes(), packed);
  if (layout.has_column_map) {
    std::memcpy(packed + kLineBytes, weight.input_columns, layout.columns * sizeof(int32_t));
  }
  parallel_for(layout.panels(), kPanelsPerTask, [&](int64_t panel) {
    pack_panel(weight, layout, panel, packed + layout.panel_offset(panel));
  });
}

}  // namespace lowbit
