// Multi-head latent attention. The cache holds a latent and a rotated part for each token, and
// each head has two matrices that widen the latent to the rest of its key, and to its value.
//
// That has two forms. Absorbed, a head's query is taken into the latents' space and attends to the
// cache as it is. Expanded, the keys and values are made, which pays only for many queries. They
// round differently, so the caller chooses by position and never by what else is in the step.
#pragma once

#include <vector>

#include "cpu/adapters.h"

namespace lowbit {

struct LatentHead {
  PackedWeight keys;    // [key size, latent size], or the other way round if they are turned.
  PackedWeight values;  // [value size, latent size]
};

struct LatentAttention {
  // Its query has each head's own key size and its output the value size. Its cache is latent.
  Attention attention;
  std::vector<LatentHead> heads;
  bool keys_are_turned;
  bool quantize_activations;
  int key_size, value_size;  // Of a head, without the rotated part.

  // [sequence][2], or null: the positions that are expanded, from the first to before the second.
  const int32_t* expanded = nullptr;
  // If it has data, the positions that each token attends to, as choose_keys leaves them.
  Rows chosen = {};
  int most_chosen = 0;
  // LoRA's factors for both matrices of every head. `slots` has one for each token, or is empty.
  AdapterFactor adapter_a = {}, adapter_b = {};
  std::vector<int64_t> slots = {};

  int latent_size() const { return attention.cache.value_size; }
  int rotated_size() const { return attention.cache.key_size - latent_size(); }
};

// The caller has checked the sequences and the slots. Throws if a chosen position is not visible.
void attend_to_latents(const LatentAttention& layer);

}  // namespace lowbit
