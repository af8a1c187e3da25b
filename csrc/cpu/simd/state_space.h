// Mamba-2's scan. A part is a head. Tile: a few tokens by a strip of the head's state, so that each
// element is loaded and stored once for all of them. A token's sums are the same in any tile.
#pragma once

#include "cpu/recurrence.h"
#include "cpu/simd/nonlinearity.h"

namespace lowbit::LOWBIT_ISA {

class StateSpace {
 public:
  StateSpace(const Recurrence& layer, int64_t head, float* state)
      : layer_(layer), head_(head), state_(state) {}

  // For at most kLanes tokens.
  void run(int64_t first_token, int count) {
    Floats gates{};
    for (int t = 0; t < count; ++t) gates[t] = layer_.gates_of(first_token + t)[head_];
    const Floats unbounded = softplus(gates + weight(kStepBias));
    const Floats steps = -max(splat(-weight(kGreatest)), -max(splat(weight(kLeast)), unbounded));
    store(steps_, steps);
    store(decays_, exp(steps * weight(kRate)));
    for (int64_t column = 0; column < layer_.columns; column += kStripColumns) {
      for (int t = 0; t < count; t += kTokens) {
        with_constant<kTokens>(std::min(kTokens, count - t),
                               [&](auto tokens) { tile<tokens>(first_token, t, column); });
      }
    }
  }

 private:
  enum Weight { kRate, kStepBias, kLeast, kGreatest, kSkip };
  static constexpr int kVectors = kStripColumns / kLanes, kTokens = std::max(2, kLanes / 4);
  static constexpr int kAheadBytes = 2048;  // For a lone token, the state comes from memory.

  float weight(Weight which) const { return layer_.weights[which * layer_.heads + head_]; }

  // The state decays and takes in key times value. The query reads it then.
  template <int Tokens>
  void tile(int64_t first_token, int offset, int64_t column) {
    const Recurrence& l = layer_;
    const int64_t rows = l.rows, own = head_ * l.columns + column;
    const int64_t key_offset = l.out_size() + head_ / (l.heads / l.groups) * rows;
    const float *keys[Tokens], *queries[Tokens];
    Floats decays[Tokens], written[Tokens][kVectors], read[Tokens][kVectors];
    LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
      const float* inputs = l.inputs_of(first_token + offset + t);
      keys[t] = inputs + key_offset;
      queries[t] = keys[t] + l.groups * rows;
      decays[t] = splat(decays_[offset + t]);
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats value = load<Floats>(inputs + own + v * kLanes);
        written[t][v] = value * steps_[offset + t];
        read[t][v] = value * weight(kSkip);
      }
    }
    float* line = state_ + column * rows;
    for (int64_t row = 0; row < rows; ++row, line += kStripColumns) {
      if constexpr (Tokens == 1) __builtin_prefetch(reinterpret_cast<char*>(line) + kAheadBytes);
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats stored = load<Floats>(line + v * kLanes);
        LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
          stored = fma(stored, decays[t], written[t][v] * keys[t][row]);
          read[t][v] = fma(stored, splat(queries[t][row]), read[t][v]);
        }
        store(line + v * kLanes, stored);
      }
    }
    LOWBIT_UNROLL for (int t = 0; t < Tokens; ++t) {
      float* out = l.out_of(first_token + offset + t) + own;
      LOWBIT_UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, read[t][v]);
    }
  }

  const Recurrence& layer_;
  const int64_t head_;
  float* const state_;
  float steps_[kLanes], decays_[kLanes];
};

// All the heads take a few tokens before any goes on, so that their keys are fetched once.
inline void run_state_space(const Recurrence& layer, const RecurrentTask& task) {
  for (int64_t token = task.first_token; token < task.end_token; token += kLanes) {
    for (int64_t head = task.first_part; head < task.end_part; ++head) {
      float* state = task.state + (head - task.first_part) * layer.rows * layer.columns;
      StateSpace(layer, head, state).run(token, std::min<int64_t>(kLanes, task.end_token - token));
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
