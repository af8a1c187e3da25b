// One stage of the W4A16 pipeline, 128 rows by 128 columns: its place in shared memory, and its way
// there.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/int4.h"

namespace lowbit::cuda {

constexpr int kWarp = 32;
constexpr int kProductThreads = kBlockRows / kPanelRows * kWarp;  // A warp for each panel.
constexpr int kChunkColumns = 32;  // Four words a row, one for each of a row's four lanes.
constexpr int kChunks = kStageColumns / kChunkColumns;
constexpr int kOctetTokens = 8;  // What one mma takes.

using Unit = Vector<uint32_t, 4>;  // What one copy moves.
constexpr int kUnitBytes = sizeof(Unit);

// An int8 level leaves most of its room in a stage free, and its outer level follows it there.
constexpr int kInnerUnits = kChunks * kBlockRows / kUnitBytes;

// Coarse takes one scale a stage. The others take one a chunk, and so any step.
enum class Scaling { kCoarse, kFine, kFineWithMinimums };

template <int kOctets, Scaling kScaling>
struct Stage {
  static constexpr int kSteps = kScaling == Scaling::kCoarse ? 1 : kChunks;
  static constexpr bool kHasMinimums = kScaling == Scaling::kFineWithMinimums;

  Unit codes[kBlockRows / kPanelRows][kChunks][kWarp];
  Unit x[kOctets * kOctetTokens][kStageColumns / kWordColumns];
  alignas(kUnitBytes) float scales[kSteps * kBlockRows];  // Or narrower ones, from the start.
  alignas(kUnitBytes) uint8_t zeros[kSteps * kBlockRows];
  alignas(kUnitBytes) float minimums[kHasMinimums ? kSteps * kBlockRows : 1];
};

// Eight lanes move 16 bytes each at a time. These orders give them eight different banks both when
// they write what is adjacent in global memory and when they read what an mma needs.
constexpr int code_slot(int word, int four_rows) { return word * 8 + (four_rows ^ 2 * word); }
constexpr int x_slot(int token, int unit) { return unit ^ token % 2 * 4; }

// What a block multiplies.
struct Tile {
  const uint8_t* data;
  int first_row;
  int first_slot;  // Of its tokens.
  int first_stage;
};

// The row of out for one of a tile's tokens, or -1.
LOWBIT_DEVICE int route_at(const Int4Product& product, int slot) {
  const int route = product.routes.slots ? product.routes.slots[slot] : slot;
  return route < product.tokens ? route : -1;
}

// A thread's share of the scales, zero points or minimums: at most one unit a stage.
class GridCopier {
 public:
  LOWBIT_DEVICE GridCopier(const Int4Weight& weight, const Tile& tile, int64_t offset, int bytes,
                           int64_t outer = kAbsent) {
    int steps = kStageColumns / weight.step, unit = threadIdx.x;
    if (outer != kAbsent && unit >= kInnerUnits) {
      offset = outer, bytes = 2, steps = 1, unit -= kInnerUnits;
    }
    const int step_units = kBlockRows * bytes / kUnitBytes, step = unit / step_units;
    const int row = tile.first_row + unit % step_units * kUnitBytes / bytes;
    is_active_ = offset != kAbsent && step < steps && row < weight.padded_rows;
    stride_ = steps * weight.padded_rows * bytes;
    from_ = tile.data;
    if (is_active_) {
      from_ +=
          offset + (int64_t(tile.first_stage * steps + step) * weight.padded_rows + row) * bytes;
    }
  }

  LOWBIT_DEVICE void copy(void* to, int stage) const {
    if (!is_active_) return;
    copy_async(static_cast<Unit*>(to) + threadIdx.x, from_ + int64_t(stage) * stride_, true);
  }

 private:
  const uint8_t* from_;
  int stride_;
  bool is_active_;
};

// A thread's share of a tile's stages. Rows past the padded ones are neither copied nor multiplied.
template <int kOctets, Scaling kScaling>
class StageCopier {
 public:
  LOWBIT_DEVICE StageCopier(const Int4Product& product, const Tile& tile)
      : scales_(product.weight, tile, product.weight.scales, product.weight.scale_bytes(),
                product.weight.outer_scales),
        zeros_(product.weight, tile, product.weight.zeros, 1),
        minimums_(product.weight, tile, product.weight.minimums, product.weight.minimum_bytes(),
                  product.weight.outer_minimums) {
    const Int4Weight& weight = product.weight;
    const int row = tile.first_row + threadIdx.x / kWarp * kPanelRows;
    const int first_column = tile.first_stage * kStageColumns;
    codes_ = nullptr;
    if (row < weight.padded_rows) {
      const int64_t before = int64_t(row) * weight.columns + int64_t(first_column) * kPanelRows;
      codes_ = reinterpret_cast<const Unit*>(tile.data + weight.codes + before / 2) +
               threadIdx.x % kWarp;
    }
    x_ = static_cast<const uint16_t*>(product.x.data);
    x_stride_ = product.x.stride;
    x_column_ = first_column + threadIdx.x % kRowUnits * kWordColumns;
    inputs_ = product.inputs;
    LOWBIT_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      const int route = route_at(product, tile.first_slot + token_in(octet));
      x_rows_[octet] = route < 0 ? -1 : route / product.routes.per_input;
    }
  }

  LOWBIT_DEVICE void copy(Stage<kOctets, kScaling>& to, int stage) const {
    const int lane = threadIdx.x % kWarp;
    if (codes_) {
      LOWBIT_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        copy_async(&to.codes[threadIdx.x / kWarp][chunk][code_slot(lane / 8, lane % 8)],
                   codes_ + (stage * kChunks + chunk) * kWarp, true);
      }
    }
    const int column = x_column_ + stage * kStageColumns;
    LOWBIT_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      const int token = token_in(octet);
      const bool is_present = x_rows_[octet] >= 0 && column < inputs_;
      copy_async(&to.x[token][x_slot(token, threadIdx.x % kRowUnits)],
                 x_ + (is_present ? x_rows_[octet] * x_stride_ + column : 0), is_present);
    }
    scales_.copy(to.scales, stage);
    zeros_.copy(to.zeros, stage);
    if constexpr (kScaling == Scaling::kFineWithMinimums) minimums_.copy(to.minimums, stage);
  }

 private:
  static constexpr int kRowUnits = kStageColumns / kWordColumns;
  static_assert(kProductThreads == kOctetTokens * kRowUnits);

  static LOWBIT_DEVICE int token_in(int octet) {
    return octet * kOctetTokens + threadIdx.x / kRowUnits;
  }

  GridCopier scales_, zeros_, minimums_;
  const Unit* codes_;
  const uint16_t* x_;
  int64_t x_stride_;
  int x_column_, inputs_;
  int x_rows_[kOctets];
};

}  // namespace lowbit::cuda
