// Gated linear attention. Operands: one sequence, one key head and the value heads that share it.
// Tile: one token by a strip of kMemoryColumns columns of a memory, laid out as in gated_delta.h.
// kMemoryColumns must divide both head sizes.
#pragma once

#include <cmath>

#include "cpu/gated_delta.h"
#include "cpu/simd/nonlinearity.h"

namespace lowbit::LOWBIT_ISA {

class DeltaRule {
 public:
  DeltaRule(const GatedDelta& layer, int64_t sequence, int key_head)
      : layer_(layer),
        sequence_(sequence),
        key_head_(key_head),
        block_(layer.sequences.blocks(sequence)[0]) {}

  void run() {
    const GatedDelta& l = layer_;
    const int32_t* starts = l.sequences.query_starts + sequence_;
    for (int64_t token = starts[0]; token < starts[1]; ++token) {
      const bool is_first = l.sequences.lengths[sequence_] == starts[1] - token;
      convolve(token, is_first, key_head_ * l.key_size, l.key_size, query_);
      convolve(token, is_first, (l.key_heads + key_head_) * l.key_size, l.key_size, key_);
      normalize(query_, 1 / std::sqrt(float(l.key_size)));
      normalize(key_, 1);
      for (int head = key_head_ * l.group(); head < (key_head_ + 1) * l.group(); ++head) {
        const int64_t channel = int64_t{2} * l.key_heads * l.key_size + head * l.value_size;
        convolve(token, is_first, channel, l.value_size, value_);
        remember(token, is_first, head);
      }
    }
  }

 private:
  static constexpr int kVectors = kMemoryColumns / kLanes;

  // Also moves the history on by one token.
  void convolve(int64_t token, bool is_first, int64_t channel, int count, float* to) {
    const GatedDelta& l = layer_;
    const int64_t stride = l.channels();
    float* history = static_cast<float*>(l.histories.at(block_, channel));
    to_float(l.inputs.at(token, channel), l.inputs.dtype, count, to);
    for (int i = 0; i < count; i += kLanes) {
      const float* filters = l.filters + channel + i;
      Floats later = load<Floats>(to + i);
      Floats sum = later * load<Floats>(filters + (l.taps - 1) * stride);
      for (int tap = l.taps - 2; tap >= 0; --tap) {
        float* place = history + tap * stride + i;
        const Floats earlier = is_first ? Floats{} : load<Floats>(place);
        sum = fma(earlier, load<Floats>(filters + tap * stride), sum);
        store(place, std::exchange(later, earlier));
      }
      store(to + i, apply(Nonlinearity::kSilu, sum));
    }
  }

  float dot(const float* a, const float* b) const {
    Floats sums{};
    for (int i = 0; i < layer_.key_size; i += kLanes) {
      sums = fma(load<Floats>(a + i), load<Floats>(b + i), sums);
    }
    return sum_lanes(sums);
  }

  void normalize(float* values, float length) const {
    const float factor = length / std::sqrt(dot(values, values) + 1e-6f);
    for (int i = 0; i < layer_.key_size; ++i) values[i] *= factor;
  }

  float gate(int64_t token, int index) const {
    float value;
    to_float(layer_.gates.at(token, index), layer_.gates.dtype, 1, &value);
    return value;
  }

  // The memory decays, and moves towards giving this value for this key. The query reads it then.
  void remember(int64_t token, bool is_first, int head) {
    const GatedDelta& l = layer_;
    const float strength = 1 / (1 + std::exp(-gate(token, head)));
    const float rate = gate(token, l.value_heads + head) + l.rate_biases[head];
    const float softplus = std::max(rate, 0.0f) + std::log1p(std::exp(-std::abs(rate)));
    const float decay = std::exp(-std::exp(l.log_rates[head]) * softplus);
    const float overlap = dot(query_, key_);
    const int size = l.key_size, area = size * l.value_size;
    float* memory = static_cast<float*>(l.memories.at(block_, int64_t{head} * area));
    if (is_first) std::fill_n(memory, area, 0.0f);
    for (int column = 0; column < l.value_size; column += kMemoryColumns) {
      float* strip = memory + column * size;
      // Even and odd rows are summed apart, to have enough independent sums.
      Floats recalled[2][kVectors] = {}, read[2][kVectors] = {}, change[kVectors];
      for (int pair = 0; pair < size; pair += 2) {
        LOWBIT_UNROLL for (int odd = 0; odd < 2; ++odd) {
          LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Floats stored = load<Floats>(strip + (pair + odd) * kMemoryColumns + v * kLanes);
            recalled[odd][v] = fma(stored, splat(key_[pair + odd]), recalled[odd][v]);
            read[odd][v] = fma(stored, splat(query_[pair + odd]), read[odd][v]);
          }
        }
      }
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* value = value_ + column + v * kLanes;
        change[v] = (load<Floats>(value) - (recalled[0][v] + recalled[1][v]) * decay) * strength;
        store(value, (read[0][v] + read[1][v]) * decay + change[v] * overlap);
      }
      for (int row = 0; row < size; ++row) {
        const Floats key = splat(key_[row]);
        LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
          float* stored = strip + row * kMemoryColumns + v * kLanes;
          store(stored, fma(key, change[v], load<Floats>(stored) * decay));
        }
      }
    }
    from_float(value_, l.value_size, l.out.dtype, l.out.at(token, head * l.value_size));
  }

  const GatedDelta& layer_;
  const int64_t sequence_;
  const int key_head_;
  const int64_t block_;
  alignas(kLineBytes) float query_[kMaxHeadSize], key_[kMaxHeadSize], value_[kMaxHeadSize];
};

inline void run_delta_rule(const GatedDelta& layer, int64_t sequence, int key_head) {
  DeltaRule(layer, sequence, key_head).run();
}

}  // namespace lowbit::LOWBIT_ISA
