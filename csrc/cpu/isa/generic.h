// Any little-endian CPU, through the compiler's own vectors. isa/lanes.h says what this header
// must provide.
#pragma once

#include <algorithm>

#include "common.h"

namespace lowbit::generic {

constexpr int kLanes = 4;
#include "cpu/isa/lanes.h"

constexpr int kInt8TileTokens = 2;
constexpr int kUnpackedTileTokens = kInt8TileTokens;
constexpr int kFloatTileTokens = 3;
constexpr int int8_tile_panels(int /*tokens*/) { return 1; }
constexpr int float_tile_panels(int /*tokens*/) { return 1; }
constexpr int kNarrowestSum = 8;
constexpr int kInt8UnpackFromTokens = 4;
constexpr int kStreamingTileTokens = 0;
// None: tiles for one token gain nothing here, and would take minutes to compile.
constexpr int kOneTokenPanels = 0;
constexpr bool kOneTokenPrefetches = false;
using MatrixUnit = void;
constexpr int kMatrixTokens = 0;

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline float max_lane(Floats a) { return std::max({a[0], a[1], a[2], a[3]}); }

template <class Element>
inline Ints load_widened(const void* from) {
  Element elements[kLanes];
  std::memcpy(elements, from, sizeof(elements));
  return Ints{elements[0], elements[1], elements[2], elements[3]};
}

template <class Element>
inline void store_narrowed(void* to, Ints a) {
  const Element elements[kLanes] = {Element(a[0]), Element(a[1]), Element(a[2]), Element(a[3])};
  std::memcpy(to, elements, sizeof(elements));
}

constexpr int32_t kFloatInfinity = 0x7F800000;
constexpr int32_t kHalfInfinity = 0x7C00;
constexpr int32_t kSmallestNormalHalf = 0x0400;
constexpr int32_t kExponentShift = (127 - 15) << 23;
constexpr int kExtraMantissaBits = 13;

inline Floats from_f16(Halves a) {
  const Ints bits = __builtin_convertvector(a, Ints);
  const Ints magnitude = bits & 0x7FFF;
  const Ints moved = magnitude << kExtraMantissaBits;
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints finite = magnitude < kSmallestNormalHalf ? subnormal : moved + kExponentShift;
  const Ints value = magnitude >= kHalfInfinity ? moved | kFloatInfinity : finite;
  return Floats(Words(value) | Words(bits & 0x8000) << 16);
}

inline Ints to_f16_bits(Floats a) {
  const Ints magnitude = Ints(a) & 0x7FFFFFFF;
  // Next to 0.5 floats are 2^-24 apart, like subnormal halves, so the addition rounds for us.
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - Ints(splat(0.5f));
  const Ints ties_to_even = 0xFFF + (magnitude >> kExtraMantissaBits & 1);
  const Ints normal = (magnitude - kExponentShift + ties_to_even) >> kExtraMantissaBits;
  Ints bits = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
  bits = bits > kHalfInfinity ? splat(kHalfInfinity) : bits;
  bits = magnitude > kFloatInfinity ? splat(kHalfInfinity | 0x200) : bits;
  return bits | (Ints(a) >> 16 & 0x8000);
}

inline Ints load_u8(const void* from) { return load_widened<uint8_t>(from); }
inline Ints load_i8(const void* from) { return load_widened<int8_t>(from); }
inline Ints load_u16(const void* from) { return load_widened<uint16_t>(from); }

inline Halves paired_e4m3_as_f16(const uint8_t* pairs, bool second, int lane) {
  return e4m3_as_f16(high_bytes(pairs, second, lane));
}

inline void store_i8(void* to, Ints a) { store_narrowed<int8_t>(to, a); }
inline void store_u16(void* to, Ints a) { store_narrowed<uint16_t>(to, a); }
inline void store_f16(void* to, Floats a) { store_u16(to, to_f16_bits(a)); }

inline Words gather(const uint32_t* table, const uint16_t* indices) {
  Words found{};
  for (int i = 0; i < kLanes; ++i) found[i] = table[indices[i]];
  return found;
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  uint8_t values[sizeof(Ints)];
  store(values, bytes);
  for (uint8_t& value : values) value = table[value];
  return load<Ints>(values);
}

inline Ints multiply_shorts(Ints a, int32_t b) { return a * b; }

// Adds the products of the two 16-bit halves of each lane.
inline Ints add_pair_products(Ints total, Ints a, Ints b) {
  const auto low = [](Ints both) { return Ints(Words(both) << 16) >> 16; };
  return total + low(a) * low(b) + (a >> 16) * (b >> 16);
}

template <int Bits, int Quads>
struct DotSum {
  static constexpr int kBias = 0;
  Ints total;

  // One product fits 16 bits, which every vector unit can multiply.
  void add(Ints codes, Ints inputs, int /*quad*/) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
    using Unsigned = uint16_t __attribute__((vector_size(sizeof(Ints))));
    const Shorts even = (Shorts(codes) & 0xFF) * (Shorts(Unsigned(inputs) << 8) >> 8);
    const Shorts odd = Shorts(Unsigned(codes) >> 8) * (Shorts(inputs) >> 8);
    total += add_halves(Ints(even)) + add_halves(Ints(odd));
  }

  static Ints add_halves(Ints a) { return (Ints(Words(a) << 16) >> 16) + (a >> 16); }
};

}  // namespace lowbit::generic
