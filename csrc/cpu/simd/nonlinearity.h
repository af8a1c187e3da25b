// Activation functions and exponentials.
#pragma once

#include "cpu/kernel_table.h"
#include "cpu/simd/vector.h"

namespace lowbit::LOWBIT_ISA {

inline Floats sigmoid(Floats x) {
  const Floats decay = exp(-max(x, -x));
  return (x < 0.0f ? decay : splat(1.0f)) / (1.0f + decay);
}

// log(1 + e^x). The logarithm of 1 + y is twice the inverse tanh of y / (2 + y), at most 1/3 here.
inline Floats softplus(Floats x) {
  const Floats small = exp(-max(x, -x)), ratio = small / (2.0f + small);
  Floats series = splat(1.0f / 13);
  LOWBIT_UNROLL for (float term : {1.0f / 11, 1.0f / 9, 1.0f / 7, 0.2f, 1.0f / 3, 1.0f}) {
    series = fma(series, ratio * ratio, splat(term));
  }
  return fma(2.0f * ratio, series, max(Floats{}, x));
}

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
inline Floats normal_cdf(Floats x) {
  const Floats z = max(x, -x) * 0.70710678f;
  const Floats t = 1.0f / (1.0f + 0.3275911f * z);
  Floats series = splat(1.061405429f);
  LOWBIT_UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

inline Floats apply(Nonlinearity nonlinearity, Floats x) {
  switch (nonlinearity) {
    case Nonlinearity::kSilu: return x * sigmoid(x);
    case Nonlinearity::kGelu: return x * normal_cdf(x);
    case Nonlinearity::kGeluTanh: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    default: return x < 0.0f ? Floats{} : x * x;
  }
}

// gpt-oss's. A NaN passes both clamps.
inline Floats clamped_swiglu(Floats gate, Floats up) {
  const Floats limit = splat(7.0f);
  gate = gate > limit ? limit : gate;
  up = max(-limit, up > limit ? limit : up);
  return gate * sigmoid(1.702f * gate) * (up + 1.0f);
}

inline void activate(Nonlinearity nonlinearity, const float* gate, int64_t count, float* up) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = load<Floats>(up + i);
    if (!gate) {
      store(up + i, apply(nonlinearity, value));
    } else if (nonlinearity == Nonlinearity::kClampedSwiglu) {
      store(up + i, clamped_swiglu(load<Floats>(gate + i), value));
    } else {
      store(up + i, apply(nonlinearity, load<Floats>(gate + i)) * value);
    }
  }
}

inline void exponentiate(const float* from, int64_t count, float largest, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, exp(load<Floats>(from + i) - largest));
  for (; i < count; ++i) to[i] = exp(splat(from[i] - largest))[0];
}

}  // namespace lowbit::LOWBIT_ISA
