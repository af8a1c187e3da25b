// Runs one row instruction. No result depends on another token, and so none on the batch.
#pragma once

#include <cmath>

#include "cpu/row_ops.h"
#include "cpu/simd/nonlinearity.h"

namespace lowbit::LOWBIT_ISA {

static_assert(kLanes <= kRowSlack);

template <class Function>
LOWBIT_INLINE void map_vectors(const RowInstruction& instruction, const Frame& frame,
                               const Function& function) {
  float* out = frame[instruction.out];
  for (const Run run : instruction.runs) {
    const float *left = frame[run.left.place], *right = frame[run.right.place];
    const Floats first_left = splat(*left), first_right = splat(*right);
    for (int i = 0; i < run.count; i += kLanes) {
      store(out + i, function(run.left.repeats ? first_left : load<Floats>(left + i),
                              run.right.repeats ? first_right : load<Floats>(right + i)));
    }
    out += run.count;
  }
}

// For what models apply to only a few values a token.
template <class Function>
void map_scalars(const RowInstruction& instruction, const Frame& frame, const Function& function) {
  float* out = frame[instruction.out];
  for (const Run run : instruction.runs) {
    const float* left = frame[run.left.place];
    for (int i = 0; i < run.count; ++i) *out++ = function(left[run.left.repeats ? 0 : i]);
  }
}

template <class Combine, class Finish>
void reduce(const RowInstruction& instruction, const Frame& frame, float neutral,
            const Combine& combine, const Finish& finish) {
  float* out = frame[instruction.out];
  for (const Run run : instruction.runs) {
    const float* values = frame[run.left.place];
    Floats total = splat(neutral);
    for (int i = 0; i < run.count; i += kLanes) {
      const Floats next =
          lane_numbers() < run.count - i ? load<Floats>(values + i) : splat(neutral);
      total = combine(total, next);
    }
    *out++ = finish(total);
  }
}

inline void run_row(const RowInstruction& instruction, const Frame& frame) {
  const auto binary = [&](auto function) { map_vectors(instruction, frame, function); };
  const auto unary = [&](auto function) { binary([&](Floats x, Floats) { return function(x); }); };
  const auto scalar = [&](auto function) { map_scalars(instruction, frame, function); };
  const auto add = [](Floats a, Floats b) { return a + b; };
  // As in torch, a NaN on either side is the result.
  const auto larger = [](Floats a, Floats b) { return a != a ? a : a > b ? a : b; };
  switch (instruction.op) {
    case RowOp::kCopy: return unary([](Floats x) { return x; });
    case RowOp::kAdd: return binary(add);
    case RowOp::kSubtract: return binary([](Floats a, Floats b) { return a - b; });
    case RowOp::kMultiply: return binary([](Floats a, Floats b) { return a * b; });
    case RowOp::kDivide: return binary([](Floats a, Floats b) { return a / b; });
    case RowOp::kMaximum: return binary(larger);
    case RowOp::kMinimum: return binary([&](Floats a, Floats b) { return -larger(-a, -b); });
    case RowOp::kLess: return binary([](Floats a, Floats b) { return to_floats(-(a < b)); });
    case RowOp::kAtMost: return binary([](Floats a, Floats b) { return to_floats(-(a <= b)); });
    case RowOp::kKeep: return binary([](Floats a, Floats b) { return b != 0.0f ? a : Floats{}; });
    case RowOp::kTanh: return unary([](Floats x) { return tanh(x); });
    case RowOp::kSigmoid: return unary([](Floats x) { return sigmoid(x); });
    case RowOp::kSilu: return unary([](Floats x) { return apply(Nonlinearity::kSilu, x); });
    case RowOp::kGelu: return unary([](Floats x) { return apply(Nonlinearity::kGelu, x); });
    case RowOp::kGeluTanh: return unary([](Floats x) { return apply(Nonlinearity::kGeluTanh, x); });
    case RowOp::kRsqrt: return scalar([](float x) { return 1 / std::sqrt(x); });
    case RowOp::kSqrt: return scalar([](float x) { return std::sqrt(x); });
    case RowOp::kExp: return scalar([](float x) { return std::exp(x); });
    case RowOp::kLog: return scalar([](float x) { return std::log(x); });
    case RowOp::kCos: return scalar([](float x) { return std::cos(x); });
    case RowOp::kSin: return scalar([](float x) { return std::sin(x); });
    case RowOp::kSum:
      return reduce(instruction, frame, 0.0f, add, [](Floats x) { return sum_lanes(x); });
    case RowOp::kLargest:
      return reduce(instruction, frame, -INFINITY, larger,
                    [](Floats x) { return sum_lanes(x != x) ? NAN : max_lane(x); });
  }
}

}  // namespace lowbit::LOWBIT_ISA
