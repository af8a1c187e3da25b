// A mixture-of-experts layer: out[t] = sum over t's experts e of weight * down_e(act(x[t])).
#pragma once

#include <map>
#include <vector>

#include "cpu/kernel_table.h"

namespace lowbit {

inline const std::map<std::string, Nonlinearity> kNonlinearities{
    {"silu", Nonlinearity::kSilu},
    {"gelu", Nonlinearity::kGelu},
    {"gelu_tanh", Nonlinearity::kGeluTanh},
    {"relu2", Nonlinearity::kReluSquared},
    {"clamped_swiglu", Nonlinearity::kClampedSwiglu}};

struct Route {
  int64_t token;
  float weight;
};

struct Expert {
  PackedWeight gate;  // No data where the activation is not gated.
  PackedWeight up;
  PackedWeight down;
  std::vector<Route> routes;  // In the order of their tokens.
  Rows biases;                // One row: those of gate, up and down in turn. Or no data.
};

struct Mixture {
  std::vector<Expert> experts;  // Those that have routes. Each token's sum follows this order.
  Rows x;
  Rows out;
  int64_t tokens;
  int64_t hidden;
  Nonlinearity nonlinearity;
  bool quantize_activations;
};

void mix_experts(const Mixture& mixture);

}  // namespace lowbit
