// Gated linear attention, as in Qwen3.5. A part is a group of heads.
// Tile: one token by a strip of a head's state. kStripColumns must divide its rows too.
#pragma once

#include <cmath>

#include "cpu/recurrence.h"
#include "cpu/simd/vector.h"

namespace lowbit::LOWBIT_ISA {

class DeltaRule {
 public:
  explicit DeltaRule(const Recurrence& layer) : layer_(layer) {}

  void run(int64_t token, int64_t group, float* state) {
    const Recurrence& l = layer_;
    const int64_t heads = l.heads / l.groups;
    normalize(l.inputs_of(token) + group * l.rows, 1 / std::sqrt(float(l.rows)), query_);
    normalize(l.inputs_of(token) + (l.groups + group) * l.rows, 1, key_);
    for (int64_t i = 0; i < heads; ++i) {
      remember(token, group * heads + i, state + i * l.rows * l.columns);
    }
  }

 private:
  static constexpr int kVectors = kStripColumns / kLanes;

  float dot(const float* a, const float* b) const {
    Floats sums{};
    for (int i = 0; i < layer_.rows; i += kLanes) {
      sums = fma(load<Floats>(a + i), load<Floats>(b + i), sums);
    }
    return sum_lanes(sums);
  }

  void normalize(const float* from, float length, float* to) const {
    const float factor = length / std::sqrt(dot(from, from) + 1e-6f);
    for (int i = 0; i < layer_.rows; i += kLanes) store(to + i, load<Floats>(from + i) * factor);
  }

  // The memory decays, and moves towards giving this value for this key. The query reads it then.
  void remember(int64_t token, int64_t head, float* memory) {
    const Recurrence& l = layer_;
    const float* gates = l.gates_of(token);
    const float strength = 1 / (1 + std::exp(-gates[head]));
    const float rate = gates[l.heads + head] + l.weights[l.heads + head];
    const float softplus = std::max(rate, 0.0f) + std::log1p(std::exp(-std::abs(rate)));
    const float decay = std::exp(-std::exp(l.weights[head]) * softplus);
    const float overlap = dot(query_, key_);
    const float* values = l.inputs_of(token) + 2 * l.groups * l.rows + head * l.columns;
    float* out = l.out_of(token) + head * l.columns;
    const int size = l.rows;
    for (int column = 0; column < l.columns; column += kStripColumns) {
      float* strip = memory + column * size;
      // Even and odd rows are summed apart, to have enough independent sums.
      Floats recalled[2][kVectors] = {}, read[2][kVectors] = {}, change[kVectors];
      for (int pair = 0; pair < size; pair += 2) {
        LOWBIT_UNROLL for (int odd = 0; odd < 2; ++odd) {
          LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Floats stored = load<Floats>(strip + (pair + odd) * kStripColumns + v * kLanes);
            recalled[odd][v] = fma(stored, splat(key_[pair + odd]), recalled[odd][v]);
            read[odd][v] = fma(stored, splat(query_[pair + odd]), read[odd][v]);
          }
        }
      }
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats value = load<Floats>(values + column + v * kLanes);
        change[v] = (value - (recalled[0][v] + recalled[1][v]) * decay) * strength;
        store(out + column + v * kLanes, (read[0][v] + read[1][v]) * decay + change[v] * overlap);
      }
      for (int row = 0; row < size; ++row) {
        const Floats key = splat(key_[row]);
        LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
          float* stored = strip + row * kStripColumns + v * kLanes;
          store(stored, fma(key, change[v], load<Floats>(stored) * decay));
        }
      }
    }
  }

  const Recurrence& layer_;
  alignas(kLineBytes) float query_[kMaxHeadSize], key_[kMaxHeadSize];
};

inline void run_delta_rule(const Recurrence& layer, const RecurrentTask& task) {
  DeltaRule rule(layer);
  for (int64_t group = task.first_part; group < task.end_part; ++group) {
    float* state = task.state + (group - task.first_part) * (layer.state_size() / layer.groups);
    for (int64_t token = task.first_token; token < task.end_token; ++token) {
      rule.run(token, group, state);
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
