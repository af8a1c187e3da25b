// Arithmetic on the fp32 values of one token: all that a model does between its products.
#pragma once

#include <vector>

#include "common.h"

namespace lowbit {

// An operation may read and write this many floats past its last.
constexpr int kRowSlack = 16;

// bindings/plan_builder.cpp names the values of both enumerations for Python.
enum class Space { kConstants, kKept, kTemporary };
// clang-format off
enum class RowOp {
  kCopy, kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum,
  kLess, kAtMost,  // These give 1 or 0.
  kKeep,  // The left value, or 0 where the right one is 0.
  kTanh, kSigmoid, kSilu, kGelu, kGeluTanh,
  kRsqrt, kSqrt, kExp, kLog, kCos, kSin,
  kSum, kLargest  // Each run gives one value.
};
// clang-format on

struct Place {
  Space space;
  int32_t offset;
};

// Where each space starts for one token.
struct Frame {
  float* starts[3];

  float* operator[](Place place) const { return starts[int(place.space)] + place.offset; }
};

struct Operand {
  Place place;
  bool repeats;  // One value serves the whole run.
};

struct Run {
  int32_t count;
  Operand left, right;
};

// The results of the runs follow each other from `out` on.
struct RowInstruction {
  RowOp op;
  Place out;
  std::vector<Run> runs;
};

}  // namespace lowbit
