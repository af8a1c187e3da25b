// Arm's NEON with the dot product of Armv8.2. isa/lanes.h says what this header must provide.
#pragma once

#include <arm_neon.h>

#include "common.h"

namespace lowbit::neon_dot {

constexpr int kLanes = 4;
#include "cpu/isa/lanes.h"

// A panel takes four of the 32 registers.
constexpr int kInt8TileTokens = 4;
constexpr int kFloatTileTokens = 5;
constexpr int int8_tile_panels(int tokens) { return tokens <= 2 ? 2 : 1; }
constexpr int float_tile_panels(int tokens) { return tokens <= 2 ? 2 : 1; }
constexpr int kNarrowestSum = 7;
constexpr int kInt8UnpackFromTokens = 32;
constexpr int kStreamingTileTokens = 0;  // It has not been timed on Arm.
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

// Both sides of the dot product are signed, so eight-bit codes are centred.
template <int Bits, int Quads>
struct DotSum {
  static constexpr int kBias = Bits == 8 ? 128 : 0;
  Ints total;

  void add(Ints codes, Ints inputs, int /*quad*/) {
    total = vdotq_s32(total, int8x16_t(codes) ^ int8_t(kBias), int8x16_t(inputs));
  }
};

}  // namespace lowbit::neon_dot
