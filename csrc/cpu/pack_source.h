// Reads a chunk of a panel's codes from wherever a file has them.
#pragma once

#include <algorithm>

#include "cpu/pack.h"

namespace lowbit {

constexpr int kRunColumns = 16;
// A byte for each column of a run, as the words of four quads.
using RunCodes = uint32_t __attribute__((vector_size(kRunColumns)));

// One field of a run of neighbouring packed columns.
struct FieldRun {
  int64_t places[kRunColumns];  // Of each column, or -1 for padding.
  int width;
  int shift;  // Of the field within a code.
  RunCodes flips;
  bool is_bytewise = true;   // The columns lie a byte apart,
  bool is_dense = true;      // or side by side from the start of a byte,
  bool starts_bytes = true;  // or each at the start of any byte.

  FieldRun(const CodeField& field, int shift, uint8_t flip, const int32_t* columns)
      : width(field.width), shift(shift) {
    uint8_t own_flips[kRunColumns];
    for (int i = 0; i < kRunColumns; ++i) {
      places[i] = columns[i] < 0 ? -1 : field.places[columns[i]];
      own_flips[i] = columns[i] < 0 ? 0 : flip >> shift;
      is_bytewise &= places[0] >= 0 && places[i] == places[0] + 8 * i;
      is_dense &= places[0] % 8 == 0 && places[i] == places[0] + width * i;
      starts_bytes &= places[i] % 8 == 0;
    }
    flips = load<RunCodes>(own_flips);
  }
};

// Gives a byte to each of a run's fields that lie side by side. Its other bits are left over.
template <class Eight>
RunCodes spread(const uint8_t* from) {
  constexpr int kWidth = sizeof(Eight);
  constexpr auto low = [](int bits) { return (uint64_t{1} << bits) - 1; };
  uint64_t __attribute__((vector_size(kRunColumns))) fields = {load<Eight>(from),
                                                               load<Eight>(from + kWidth)};
  fields = (fields | fields << (32 - 4 * kWidth)) & low(4 * kWidth) * 0x0000000100000001;
  fields = (fields | fields << (16 - 2 * kWidth)) & low(2 * kWidth) * 0x0001000100010001;
  return RunCodes(fields | fields << (8 - kWidth));
}

// Rows past `rows` and padding columns stay zero.
struct PanelSource {
  const uint8_t* codes;
  const int64_t* row_places;
  int rows;
  bool rows_start_bytes = true;
  int64_t first_byte, byte_span;  // Of the rows' places.

  PanelSource(const uint8_t* codes, const int64_t* row_places, int rows)
      : codes(codes), row_places(row_places), rows(rows) {
    for (int row = 0; row < rows; ++row) rows_start_bytes &= row_places[row] % 8 == 0;
    const auto [first, last] = std::minmax_element(row_places, row_places + rows);
    first_byte = *first / 8;
    byte_span = *last / 8 - first_byte + 1;
  }

  // The hardware loses track of so many streams. A diagonal meets them, whichever way they run.
  void prefetch(const FieldRun& run) const {
    for (int i = 0; i < rows; ++i) {
      __builtin_prefetch(codes + ((row_places[i] + std::max<int64_t>(run.places[i], 0)) >> 3));
    }
  }

  // For a chunk of whole elements, as [column / Group][row][column % Group].
  template <class Element, int Group>
  void copy_to(const FieldRun* runs, uint8_t* __restrict to) const {
    for (int row = 0; row < rows; ++row) {
      const uint8_t* const from = codes + row_places[row] / 8;
#pragma GCC unroll 32
      for (int column = 0; column < kChunkColumns; ++column) {
        const int64_t place = runs[column / kRunColumns].places[column % kRunColumns];
        const int index = (column / Group * kPanelRows + row) * Group + column % Group;
        if (place >= 0) store(to + index * sizeof(Element), load<Element>(from + (place >> 3)));
      }
    }
  }

  // Adds a field to each row's integer codes.
  void add_field(const FieldRun& run, RunCodes* __restrict by_row) const {
    const uint32_t mask = 0x01010101u * ((1 << run.width) - 1);
    const auto add = [&](const auto& fields_at) {
      for (int row = 0; row < rows; ++row) {
        by_row[row] |= ((fields_at(row_places[row]) ^ run.flips) & mask) << run.shift;
      }
    };
    const uint8_t* const first = codes + std::max<int64_t>(run.places[0], 0) / 8;
    const int dense_width = rows_start_bytes && run.is_dense ? run.width : 0;
    if (rows_start_bytes && run.is_bytewise) {
      const int offset = run.places[0] % 8;
      add([&](int64_t row) { return load<RunCodes>(first + (row >> 3)) >> offset; });
    } else if (dense_width == 4) {
      add([&](int64_t row) { return spread<uint32_t>(first + (row >> 3)); });
    } else if (dense_width == 2) {
      add([&](int64_t row) { return spread<uint16_t>(first + (row >> 3)); });
    } else if (dense_width == 1) {
      add([&](int64_t row) { return spread<uint8_t>(first + (row >> 3)); });
    } else if (run.starts_bytes && byte_span <= kPanelRows) {  // Transposed, as AWQ's are.
      uint8_t turned[kPanelRows][kRunColumns];
      for (int byte = 0; byte < byte_span; ++byte) {
        for (int i = 0; i < kRunColumns; ++i) {
          turned[byte][i] = codes[first_byte + byte + (run.places[i] >> 3)];
        }
      }
      add([&](int64_t row) { return load<RunCodes>(turned[(row >> 3) - first_byte]) >> row % 8; });
    } else {
      add([&](int64_t row) {
        uint8_t fields[kRunColumns];
        for (int i = 0; i < kRunColumns; ++i) {
          const int64_t bit = row + run.places[i];
          fields[i] = run.places[i] < 0 ? 0 : codes[bit >> 3] >> (bit & 7);
        }
        return load<RunCodes>(fields);
      });
    }
  }
};

struct ChunkSource {
  const PanelSource& panel;
  const FieldRun* runs;  // [kChunkColumns / kRunColumns][fields]
  int fields;
};

}  // namespace lowbit
