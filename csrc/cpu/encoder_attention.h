// Attention without a cache or a causal mask: each token sees its whole sequence.
#pragma once

#include <span>

#include "cpu/attention.h"

namespace lowbit {

// `settings` has the query, the output and the sizes of a cache, but no pages and no sequences. Its
// window reaches as far forwards as backwards. The caller has checked `starts`.
void attend_to_all(const Attention& settings, const Heads& keys, const Heads& values,
                   std::span<const int32_t> starts);

}  // namespace lowbit
