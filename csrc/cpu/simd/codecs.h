// Reading stored codes into vectors. `lane` is the first of the panel's rows that a vector holds.
#pragma once

#include "cpu/simd/vector.h"

namespace lowbit::LOWBIT_ISA {

// Codes of StoredBits whose values, after the table if there is one, are below 2^ValueBits.
template <int StoredBits, int ValueBits = StoredBits, bool Table = false>
struct IntegerCodec {
  static constexpr bool kInteger = true;
  static constexpr bool kHasTable = Table;
  static constexpr int kValueBits = ValueBits;
  static constexpr bool kMayHaveIntegerScales = StoredBits <= kMaxIntegerScaledBits && !Table;
  static constexpr int kColumnBytes = kPanelRows * StoredBits / 8;
  static constexpr int kChunkBytes = kChunkColumns * kColumnBytes;

  // Four consecutive columns of each row, a byte each.
  static LOWBIT_INLINE Ints quad(const uint8_t* chunk, int index, int lane, const uint8_t* table) {
    const uint8_t* rows = chunk + lane * 4;
    if constexpr (StoredBits == 8) return load<Ints>(rows + index * kLineBytes);
    const Ints codes = Ints(plane<4>(rows, index) | plane<2>(rows, index) | plane<1>(rows, index));
    return Table ? look_up(table, codes) : codes;
  }

  // One column of each row, as a whole lane. The column counts from `codes`, the start of a chunk.
  static LOWBIT_INLINE Ints column(const uint8_t* codes, unsigned column, int lane,
                                   const uint8_t* table) {
    const uint8_t* rows = codes + column / kChunkColumns * kChunkBytes + lane * 4;
    const unsigned inside = column % kChunkColumns;
    const Ints code = Ints(field<8>(rows, inside) | field<4>(rows, inside) |
                           field<2>(rows, inside) | field<1>(rows, inside));
    return Table ? look_up(table, code) & 0xFF : code;
  }

 private:
  template <int Width>
  static LOWBIT_INLINE Words field(const uint8_t* rows, unsigned column) {
    if constexpr (!(StoredBits & Width)) return Words{};
    constexpr unsigned kShift = plane_shift(StoredBits, Width), kQuadsPerLine = 8 / Width;
    const unsigned quad = column / 4;
    const Words line = load<Words>(rows + (kShift + quad / kQuadsPerLine) * kLineBytes);
    return (line >> (column % 4 * 8 + quad % kQuadsPerLine * Width) & ((1 << Width) - 1)) << kShift;
  }

  template <int Width>
  static LOWBIT_INLINE Words plane(const uint8_t* rows, int index) {
    if constexpr (!(StoredBits & Width)) return Words{};
    constexpr int kShift = plane_shift(StoredBits, Width), kQuadsPerLine = 8 / Width;
    constexpr uint32_t kMask = 0x01010101u * (((1 << Width) - 1) << kShift & 0xFF);
    const Words line = load<Words>(rows + (kShift + index / kQuadsPerLine) * kLineBytes);
    const int move = index % kQuadsPerLine * Width - kShift;
    return (move >= 0 ? line >> move : line << -move) & kMask;
  }
};

template <int ValueBits>
using TableCodec = IntegerCodec<4, std::max(ValueBits, kNarrowestSum), true>;

// An e4m3 value moved into an fp16's fields is 256 times too small, subnormals included.
// Its NaN would come out finite, so weights that hold one are packed as fp16.
constexpr float kE4M3Unit = 256.0f;

template <Code Type>
struct FloatCodec {
  static constexpr bool kInteger = false;
  static constexpr int kBytes = Type == Code::kF32 ? 4 : Type >= Code::kF16 ? 2 : 1;
  static constexpr int kColumnBytes = kPanelRows * kBytes;

  static LOWBIT_INLINE Floats column(const uint8_t* codes, int index, int lane, const uint8_t*) {
    const uint8_t* from = codes + index * kColumnBytes + lane * kBytes;
    const uint8_t* pairs = codes + index / 2 * 2 * kColumnBytes;
    if constexpr (Type == Code::kE4M3) return from_f16(paired_e4m3_as_f16(pairs, index % 2, lane));
    if constexpr (Type == Code::kE5M2) return from_f16(high_bytes(pairs, index % 2, lane) & -256);
    if constexpr (Type == Code::kF16) return load_floats<DType::kF16>(from);
    if constexpr (Type == Code::kBF16) return load_floats<DType::kBF16>(from);
    return load_floats<DType::kF32>(from);
  }
};

// Codes of four bits whose values no integers can stand for.
struct FloatTableCodec {
  static constexpr bool kInteger = false;
  static constexpr int kColumnBytes = kPanelRows / 2;

  // One of the four columns that start at `codes`.
  static LOWBIT_INLINE Floats column(const uint8_t* codes, int index, int lane,
                                     const uint8_t* table) {
    const Ints places = load_u16(codes + lane * 2) >> index * 4 & 15;
#if !defined(__clang__)
    if constexpr (kLanes == kTableEntries) return __builtin_shuffle(load<Floats>(table), places);
    if constexpr (2 * kLanes == kTableEntries) {
      return __builtin_shuffle(load<Floats>(table), load<Floats>(table + sizeof(Floats)), places);
    }
#endif
    Floats values{};
    for (int i = 0; i < kLanes; ++i) values[i] = load<float>(table + places[i] * sizeof(float));
    return values;
  }
};

LOWBIT_INLINE Floats load_scales(const uint8_t* group, ScaleType type, int lane) {
  constexpr int32_t kSmallestE8M0 = 0x00400000;  // 2^-127 is subnormal in fp32.
  if (type == ScaleType::kF16) return load_floats<DType::kF16>(group + lane * 2);
  if (type == ScaleType::kBF16) return load_floats<DType::kBF16>(group + lane * 2);
  if (type == ScaleType::kF32) return load_floats<DType::kF32>(group + lane * 4);
  if (type == ScaleType::kE4M3) {
    const Halves codes = __builtin_convertvector(load_u8(group + lane) << 8, Halves);
    return from_f16(e4m3_as_f16(codes)) * kE4M3Unit;
  }
  if (type == ScaleType::kE8M0)
    return Floats(max(load_u8(group + lane) << 23, splat(kSmallestE8M0)));
  return splat(1.0f);
}

LOWBIT_INLINE Ints load_inner(const uint8_t* group, ScaleType type, int lane) {
  if (type == ScaleType::kI8) return load_i8(group + lane);
  if (type == ScaleType::kOddNibble) {
    static constexpr uint32_t kShifts[] = {0, 4, 8, 12, 16, 20, 24, 28,
                                           0, 4, 8, 12, 16, 20, 24, 28};
    static constexpr int32_t kIsSecond[] = {0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};
    Ints words = splat(load<int32_t>(group + lane / 8 * 4));
    if constexpr (kLanes > 8)
      words = load<Ints>(kIsSecond) ? splat(load<int32_t>(group + 4)) : words;
    return Ints((Words(words) >> load<Words>(kShifts + lane) & 15) * 2 + 1);
  }
  const Ints bytes = load_u8(group + lane);
  return type == ScaleType::kLowNibble ? bytes & 15 : bytes >> 4;
}

// `outer` counts only where the type is an inner level.
LOWBIT_INLINE Floats load_factors(const uint8_t* group, ScaleType type, int lane, Floats outer) {
  return is_inner(type) ? to_floats(load_inner(group, type, lane)) * outer
                        : load_scales(group, type, lane);
}

// Calls body(type). The commonest types get code of their own, if the body is inlined.
template <class Body>
LOWBIT_INLINE void with_common_type(ScaleType type, const Body& body) {
  if (type == ScaleType::kF16) return body(ScaleType::kF16);
  if (type == ScaleType::kI8) return body(ScaleType::kI8);
  body(type);
}

// Calls body(Codec{}) with the codec that reads this layout.
template <class Body>
void with_codec(const Layout& layout, const Body& body) {
  switch (layout.code) {
    case Code::kInteger:
      return with_constant<7>(layout.value_bits - 1,
                              [&](auto bits) { body(IntegerCodec<bits + 1>{}); });
    case Code::kTable:
      if (layout.value_bits <= 5) return body(TableCodec<5>{});
      if (layout.value_bits <= 7) return body(TableCodec<7>{});
      return body(TableCodec<8>{});
    case Code::kE4M3: return body(FloatCodec<Code::kE4M3>{});
    case Code::kE5M2: return body(FloatCodec<Code::kE5M2>{});
    case Code::kF16: return body(FloatCodec<Code::kF16>{});
    case Code::kBF16: return body(FloatCodec<Code::kBF16>{});
    case Code::kF32: return body(FloatCodec<Code::kF32>{});
    case Code::kFloatTable: return body(FloatTableCodec{});
  }
}

}  // namespace lowbit::LOWBIT_ISA
