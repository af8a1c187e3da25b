// Intel's AMX as a MatrixUnit: the exact dot products of kTokens tokens and a panel of whole bytes,
// for each group of a slab. A quad of layout.h is one row of a tile, so nothing is rearranged.
//
// The instructions are written out, since compilers' intrinsics hide what memory they touch.
#pragma once

#include <algorithm>

#include "cpu/kernel_table.h"

namespace lowbit {

class Amx {
 public:
  static constexpr int kTokens = 16;
  using Dots = int32_t[kTokens][kPanelRows];

  // `columns` is a multiple of `group_size`. Other libraries use the tiles too, so their shapes are
  // set anew each time.
  Amx(const uint8_t* const* codes, int columns, int group_size, int /*bias*/)
      : codes_(codes),
        columns_(columns),
        group_size_(group_size),
        depth_(std::min(group_size, 64)) {
    Shapes shapes;
    for (int set : {0, 1}) {
      shapes.set(kSums + set, kTokens, kLineBytes);
      shapes.set(kInputs + set, kTokens, depth_);
      shapes.set(kCodes + set, depth_ / 4, kLineBytes);
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  Amx(const Amx&) = delete;
  ~Amx() { asm volatile("tilerelease"); }  // Or each switch of threads would save 8 KB.

  void multiply(int panel, const Int8Slab* x, Dots* dots) const {
    // Tiles are not renamed, so neighbouring groups take different ones and can overlap.
    for (int column = 0; column < columns_; column += 2 * group_size_, dots += 2) {
      multiply_group<0>(codes_[panel], x, column, dots[0]);
      if (column + group_size_ == columns_) return;
      multiply_group<1>(codes_[panel], x, column + group_size_, dots[1]);
    }
  }

 private:
  static constexpr int kSums = 0, kInputs = 2, kCodes = 4;  // The first of two tiles each.

  struct Shapes {
    uint8_t palette = 1;
    uint8_t unused[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};

    void set(int tile, int count, int bytes) {
      rows[tile] = count;
      row_bytes[tile] = bytes;
    }
  };
  static_assert(sizeof(Shapes) == 64);

  template <int Tile>
  static void load_tile(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
  }

  template <int Set>
  void multiply_group(const uint8_t* codes, const Int8Slab* x, int first, Dots& dots) const {
    asm volatile("tilezero %%tmm%c0" ::"n"(kSums + Set));
    for (int column = first; column < first + group_size_; column += depth_) {
      load_tile<kInputs + Set>(x->codes + column, sizeof(Int8Slab));
      load_tile<kCodes + Set>(codes + column * kPanelRows, kLineBytes);
      // Signed inputs times unsigned codes.
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSums + Set), "n"(kInputs + Set),
                   "n"(kCodes + Set));
    }
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(dots), "r"(int64_t{kLineBytes}),
                 "n"(kSums + Set)
                 : "memory");
  }

  const uint8_t* const* codes_;
  const int columns_, group_size_;
  const int depth_;  // The columns of one instruction.
};

}  // namespace lowbit
