// Arm's NEON with the dot product of Armv8.2. isa/lanes.h says what this header must provide.
#pragma once

#include <arm_neon.h>

#include "common.h"
#include "cpu/isa/i8mm.h"

namespace lowbit::neon_dot {

constexpr int kLanes = 4;
#include "cpu/isa/lanes.h"

using MatrixUnit = I8mm;
constexpr int kMatrixTokens = I8mm::kTokens;

// A panel takes four of the 32 registers. Twelve integer sums and their totals leave eight for the
// codes of a quad and the inputs.
constexpr int kInt8TileTokens = 3;
constexpr int kUnpackedTileTokens = kInt8TileTokens;
constexpr int kFloatTileTokens = 5;
constexpr int int8_tile_panels(int tokens) { return tokens == 1 ? 2 : 1; }
constexpr int float_tile_panels(int tokens) { return tokens <= 2 ? 2 : 1; }
constexpr int kNarrowestSum = 7;
constexpr int kInt8UnpackFromTokens = 32;
constexpr int kStreamingTileTokens = kInt8TileTokens;
constexpr int kOneTokenPanels = 2;
constexpr bool kOneTokenPrefetches = false;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline float max_lane(Floats a) { return vmaxnmvq_f32(a); }

inline Ints load_u8(const void* from) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}
inline Ints load_i8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}
inline Ints load_u16(const void* from) { return Ints(vmovl_u16(load<uint16x4_t>(from))); }
inline Floats from_f16(Halves a) { return vcvt_f32_f16(vreinterpret_f16_s16(a)); }

inline Halves paired_e4m3_as_f16(const uint8_t* pairs, bool second, int lane) {
  return e4m3_as_f16(high_bytes(pairs, second, lane));
}

inline void store_i8(void* to, Ints a) {
  const int16x4_t shorts = vmovn_s32(a);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}
inline void store_u16(void* to, Ints a) { store(to, vmovn_s32(a)); }
inline void store_f16(void* to, Floats a) { store(to, vcvt_f16_f32(a)); }

inline Words gather(const uint32_t* table, const uint16_t* indices) {
  Words found{};
  for (int i = 0; i < kLanes; ++i) found[i] = table[indices[i]];
  return found;
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}

inline Ints multiply_shorts(Ints a, int32_t b) { return a * b; }

// Adds the products of the two 16-bit halves of each lane.
inline Ints add_pair_products(Ints total, Ints a, Ints b) {
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return total + vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                            vmull_high_s16(left, right));
}

// Both sides of the dot product are signed, so eight-bit codes are centred.
template <int Bits, int Quads>
struct DotSum {
  static constexpr int kBias = Bits == 8 ? 128 : 0;
  static constexpr bool kIndexesInputs = true;
  Ints total;

  __attribute__((always_inline)) void add(Ints codes, Ints inputs, int quad) {
    const int8x16_t centred = int8x16_t(codes) ^ int8_t(kBias), four = int8x16_t(inputs);
    if (quad % 4 == 0) total = vdotq_laneq_s32(total, centred, four, 0);
    if (quad % 4 == 1) total = vdotq_laneq_s32(total, centred, four, 1);
    if (quad % 4 == 2) total = vdotq_laneq_s32(total, centred, four, 2);
    if (quad % 4 == 3) total = vdotq_laneq_s32(total, centred, four, 3);
  }
};

}  // namespace lowbit::neon_dot
