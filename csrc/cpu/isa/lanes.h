// Vector types of kLanes 32-bit lanes. An instruction set's header defines kLanes, includes this
// file inside its namespace, and adds what the compiler's vector operators cannot say.
//
// It provides the conversions, `paired_e4m3_as_f16`, `fma`, `max_lane`, `gather`, `look_up`,
// `multiply_shorts`, `add_pair_products`, the tile shapes, the three settings for few tokens, and
// DotSum<Bits, Quads>: the exact sum of (code - kBias) * input over runs of Quads quads, for codes
// below 2^Bits and inputs within +-127. It must be the same for all Bits up to kNarrowestSum, which
// then share tiles. DotSum may also declare one of these:
//   kLimitsPairs: two neighbouring inputs must add up to at most 128 in magnitude.
//   kIndexesInputs: `add` takes the inputs of four quads, and not those of one in every lane.
//
// With kMatrixTokens above 0 it has a MatrixUnit, as isa/amx.h describes.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// Subtracting zero, unlike adding it, changes no float and so compiles to a plain broadcast.
inline Floats splat(float value) { return value - Floats{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }

// The first or second byte of each row's pair, in the high half of a 16-bit lane.
inline Halves high_bytes(const uint8_t* pairs, bool second, int lane) {
  const Halves both = load<Halves>(pairs + lane * 2);
  return second ? both : both << 8;
}

// Moves an e4m3 value's fields to where an fp16 has them.
constexpr int16_t kE4M3InF16 = int16_t(0xBF80);
inline Halves e4m3_as_f16(Halves high_bytes) { return high_bytes >> 1 & kE4M3InF16; }
