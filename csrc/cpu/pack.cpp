#include "cpu/pack.h"

#include <algorithm>

#include "cpu/pack_source.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Transposed codes (AWQ, GPTQ) have several panels' rows in a cache line.
constexpr int kPanelsPerTask = 4;
constexpr int kColumnsAhead = 192;
constexpr int kQuadsPerRun = kRunColumns / 4;

// Four rows' words of each quad, for four rows at a time.
using Quads = RunCodes[kQuadsPerChunk][kPanelRows / 4];

void read_quads(const ChunkSource& source, Quads& quads) {
  for (int run = 0; run < kChunkColumns / kRunColumns; ++run) {
    RunCodes by_row[kPanelRows] = {};
    for (int field = 0; field < source.fields; ++field) {
      source.panel.add_field(source.runs[run * source.fields + field], by_row);
    }
    for (int four = 0; four < kPanelRows / 4; ++four) {
      const RunCodes* const rows = by_row + 4 * four;
      for (int i = 0; i < kQuadsPerRun; ++i) {
        quads[run * kQuadsPerRun + i][four] =
            RunCodes{rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
      }
    }
  }
}

template <int Width>
void write_plane(const Quads& quads, int bits, uint8_t* chunk) {
  if (!(bits & Width)) return;
  constexpr int kQuadsPerLine = 8 / Width;
  constexpr uint32_t kMask = 0x01010101u * ((1 << Width) - 1);
  const int shift = plane_shift(bits, Width);
  for (int line = 0; line < Width; ++line) {
    for (int four = 0; four < kPanelRows / 4; ++four) {
      RunCodes fields = {};
      for (int i = 0; i < kQuadsPerLine; ++i) {
        fields |= (quads[line * kQuadsPerLine + i][four] >> shift & kMask) << i * Width;
      }
      store(chunk + (shift + line) * kLineBytes + four * sizeof(fields), fields);
    }
  }
}

void pack_integer_chunk(const ChunkSource& source, int bits, uint8_t* chunk) {
  Quads quads;
  read_quads(source, quads);
  write_plane<8>(quads, bits, chunk);
  write_plane<4>(quads, bits, chunk);
  write_plane<2>(quads, bits, chunk);
  write_plane<1>(quads, bits, chunk);
}

void pack_float_chunk(const ChunkSource& source, int bits, uint8_t* chunk) {
  if (bits == 4) {
    Quads quads;
    read_quads(source, quads);
    const auto* const codes = reinterpret_cast<const uint8_t*>(quads);
    for (size_t i = 0; i < sizeof(quads); i += 2)
      chunk[i / 2] = (codes[i] & 15) | codes[i + 1] << 4;
  }
  if (bits == 8) source.panel.copy_to<uint8_t, 2>(source.runs, chunk);
  if (bits == 16) source.panel.copy_to<uint16_t, 1>(source.runs, chunk);
  if (bits == 32) source.panel.copy_to<uint32_t, 1>(source.runs, chunk);
}

// `indices` are those of the chunk's first row, and `stride` leads to the next row's.
void pack_vector_chunk(const ChunkSource& source, const Codebook& book, const int16_t* indices,
                       int64_t stride, uint8_t* chunk) {
  uint8_t* const highs = chunk + book.parts() * kLineBytes;
  for (int row = 0; row < source.panel.rows; ++row, indices += stride) {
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

template <class Element>
void copy_column(const void* grid, int64_t first, int64_t stride, int rows, uint8_t* to) {
  for (int row = 0; row < rows; ++row) {
    const auto* from = static_cast<const uint8_t*>(grid) + (first + row * stride) * sizeof(Element);
    store(to + row * sizeof(Element), load<Element>(from));
  }
}

void pack_scales(const UnpackedWeight& weight, const Layout& layout, int64_t first_row, int rows,
                 uint8_t* panel) {
  std::memcpy(panel + layout.row_scales_offset(), weight.row_scales + first_row,
              rows * sizeof(float));
  const int64_t groups = layout.groups(), slabs = ceil_div(layout.columns, kSlabColumns);
  const int per_slab = kSlabColumns / layout.group_size;
  const auto gather = [&](const void* grid, int bytes, int64_t count, int64_t index, uint8_t* to) {
    const int64_t first = first_row * count + index;
    if (bytes == 1) copy_column<uint8_t>(grid, first, count, rows, to);
    if (bytes == 2) copy_column<uint16_t>(grid, first, count, rows, to);
    if (bytes == 4) copy_column<uint32_t>(grid, first, count, rows, to);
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

void pack_panel(const UnpackedWeight& weight, const FieldRun* runs, const Layout& layout,
                int64_t index, uint8_t* panel) {
  const int64_t first_row = index * kPanelRows;
  const int rows = std::min<int64_t>(kPanelRows, layout.rows - first_row);
  std::memset(panel, 0, layout.panel_bytes());
  pack_scales(weight, layout, first_row, rows, panel);
  const auto pack_chunk = layout.is_integer() ? pack_integer_chunk : pack_float_chunk;
  const PanelSource rows_source(weight.codes, weight.row_places + first_row, rows);
  const int fields = weight.fields.size();
  uint8_t* chunk = panel;
  for (int64_t column = 0; column < layout.columns; column += kChunkColumns) {
    if (column % kSlabColumns == 0) chunk += layout.slab_groups_bytes();
    for (int64_t ahead = column + kColumnsAhead;
         ahead < std::min(layout.columns, column + kColumnsAhead + kChunkColumns);
         ahead += kRunColumns) {
      rows_source.prefetch(runs[ahead / kRunColumns * fields]);
    }
    const ChunkSource source{rows_source, runs + column / kRunColumns * fields, fields};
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

void pack(const UnpackedWeight& weight, const Layout& layout, uint8_t* panels) {
  std::vector<FieldRun> runs;
  for (int64_t column = 0; column < layout.columns; column += kRunColumns) {
    int shift = 0;
    for (const CodeField& field : weight.fields) {
      runs.emplace_back(field, shift, weight.flip, weight.code_columns + column);
      shift += field.width;
    }
  }
  parallel_for(layout.panels(), kPanelsPerTask, [&](int64_t panel) {
    pack_panel(weight, runs.data(), layout, panel, panels + panel * layout.panel_bytes());
  });
}

void touch_pages(uint8_t* memory, int64_t bytes) {
  constexpr int64_t kPage = 4 << 10, kHugePage = 2 << 20;
  const int64_t before = reinterpret_cast<uintptr_t>(memory) % kHugePage;
  parallel_for(ceil_div(before + bytes, kHugePage), [&](int64_t page) {
    const int64_t start = page * kHugePage - before, stop = std::min(start + kHugePage, bytes);
    for (int64_t i = std::max<int64_t>(start, 0); i < stop; i += kPage) memory[i] = 0;
  });
}

}  // namespace lowbit
