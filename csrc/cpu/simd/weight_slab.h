// A window on a block of panels that moves along their columns, and its unpacked forms.
#pragma once

#include "cpu/kernel_table.h"
#include "cpu/simd/codecs.h"

namespace lowbit::LOWBIT_ISA {

// Which cache gets the bytes. The values are __builtin_prefetch's.
enum class Prefetch { kNone = -1, kSecondLevel = 2, kFirstLevel = 3 };

// Asks for what a stream will read a little after these bytes.
template <Prefetch Into = Prefetch::kSecondLevel>
LOWBIT_INLINE void prefetch_after(const uint8_t* from, int bytes) {
  constexpr int kDistance = 3072;
  if constexpr (Into != Prefetch::kNone) {
    for (int byte = 0; byte < bytes; byte += kLineBytes) {
      __builtin_prefetch(from + kDistance + byte, 0, int(Into));
    }
  }
}

struct WeightSlab {
  const uint8_t* codes[kBlockPanels];
  const uint8_t* groups[kBlockPanels];
  const uint8_t* table;
  int panels;
  int columns;
  int group_size;
  int group_bytes;
  int groups_bytes;
  int bytes;
  int outer_offset;
  ScaleType scale_type;
  ScaleType minimum_type;
  bool has_integer_scales;  // For rounded inputs.
  bool has_zeros;
  int zero;
  float unit;  // What a decoded value of 1 stands for.

  // Starts at the block's panel `first`. Its last panel is repeated, so tiles need no narrower
  // forms.
  WeightSlab(const PackedWeight& weight, const ProductBlock& block, int first = 0)
      : table(weight.table()),
        panels(block.panels - first),
        columns(0),
        group_size(weight.layout.group_size),
        group_bytes(weight.layout.group_bytes()),
        groups_bytes(weight.layout.slab_groups_bytes()),
        bytes(weight.layout.slab_bytes()),
        outer_offset(weight.layout.outer_offset()),
        scale_type(weight.layout.scale_type),
        minimum_type(weight.layout.minimum_type),
        has_integer_scales(weight.layout.has_integer_scales()),
        has_zeros(weight.layout.has_zeros),
        zero(weight.layout.zero),
        unit(weight.layout.code == Code::kE4M3 ? kE4M3Unit : 1.0f) {
    for (int p = 0; p < kBlockPanels; ++p) {
      const int64_t panel =
          block.first_panel + std::min(first + p, block.panels - 1) * block.panel_stride;
      groups[p] = weight.panel(std::min(panel, weight.layout.panels() - 1));
      codes[p] = groups[p] + groups_bytes;
    }
  }

  int64_t groups_in(int64_t count) const { return count >> __builtin_ctz(group_size); }
  int group_count() const { return groups_in(columns + group_size - 1); }

  bool has_integer_minimums() const { return has_integer_scales && is_inner(minimum_type); }

  void skip(int64_t slabs) {
    for (int p = 0; p < kBlockPanels; ++p) {
      groups[p] += slabs * bytes;
      codes[p] += slabs * bytes;
    }
  }

  // The tiles prefetch as they read codes. This covers what lies between them. Unless it is
  // inlined, GCC drops it as having no effect.
  template <Prefetch Into = Prefetch::kSecondLevel>
  LOWBIT_INLINE void prefetch_after_groups(int count = kBlockPanels) const {
    for (int p = 0; p < count; ++p) {
      prefetch_after<Into>(groups[p] - kLineBytes, groups_bytes + kLineBytes);
    }
  }

  // Vectors are numbered through the whole block.
  static constexpr int panel_of(int vector) { return vector / kPanelVectors; }
  static constexpr int lane_of(int vector) { return vector % kPanelVectors * kLanes; }

  int minimums_offset(int index) const {
    const bool shares_bytes = minimum_type == ScaleType::kHighNibble;
    return index * group_bytes + (shares_bytes ? 0 : kPanelRows * bytes_of(scale_type));
  }

  LOWBIT_INLINE Floats outer(int level, int panel, int lane) const {
    return load_floats<DType::kF16>(groups[panel] + outer_offset + level * kOuterBytes + lane * 2);
  }

  LOWBIT_INLINE Ints stored_zeros(int index, int panel, int lane) const {
    return load_u8(groups[panel] + (index + 1) * group_bytes - kPanelRows + lane);
  }
};

// One panel's codes as whole bytes, in the layout of an 8-bit weight.
template <class Codec>
void unpack_bytes(const WeightSlab& slab, int panel, uint8_t* to) {
  const uint8_t* chunk = slab.codes[panel];
  for (int column = 0; column < slab.columns; column += kChunkColumns) {
    LOWBIT_UNROLL for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      Ints quads[kQuadsPerChunk];
      LOWBIT_UNROLL for (int q = 0; q < kQuadsPerChunk; ++q) {
        quads[q] = Codec::quad(chunk, q, lane, slab.table);
      }
      LOWBIT_UNROLL for (int q = 0; q < kQuadsPerChunk; ++q) {
        store(to + q * kLineBytes + lane * 4, quads[q]);
      }
    }
    chunk += Codec::kChunkBytes;
    to += kChunkColumns * kPanelRows;
  }
}

// One panel's values before scaling, in the layout of an fp32 weight.
template <class Codec>
void unpack_floats(const WeightSlab& slab, int panel, float* to) {
  const uint8_t* codes = slab.codes[panel];
  const int columns = slab.columns;
  if constexpr (Codec::kInteger) {
    for (int column = 0; column < columns; column += kChunkColumns, codes += Codec::kChunkBytes) {
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        Ints zeros;
        LOWBIT_UNROLL for (int q = 0; q < kQuadsPerChunk; ++q) {
          const int first = column + q * 4;
          if (q * 4 % kMinGroupSize == 0) {
            zeros = slab.has_zeros ? slab.stored_zeros(slab.groups_in(first), panel, lane)
                                   : splat(slab.zero);
          }
          const Ints quad = Codec::quad(codes, q, lane, slab.table);
          LOWBIT_UNROLL for (int i = 0; i < 4; ++i) {
            store(to + (first + i) * kPanelRows + lane, to_floats((quad >> 8 * i & 0xFF) - zeros));
          }
        }
      }
    }
  } else {
    for (int first = 0; first < columns; first += 4, codes += 4 * Codec::kColumnBytes) {
      LOWBIT_UNROLL for (int k = 0; k < 4; ++k) {
        LOWBIT_UNROLL for (int lane = 0; lane < kPanelRows; lane += kLanes) {
          store(to + (first + k) * kPanelRows + lane, Codec::column(codes, k, lane, slab.table));
        }
      }
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
