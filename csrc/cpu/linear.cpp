#include "cpu/linear.h"

#include <algorithm>

#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Below this many inputs, handing a task to another thread costs more than it saves.
constexpr int64_t kInputsPerTask = 16384;
constexpr int kStreamingTokens = 16;

}  // namespace

int64_t product_tasks(const Layout& layout, int64_t tokens) {
  return ceil_div(layout.panels(), kBlockPanels) * ceil_div(tokens, kBlockTokens);
}

void run_product_task(const PackedWeight& weight, const Activations& activations, const Rows& bias,
                      const Rows& out, int64_t task) {
  const int64_t row_blocks = ceil_div(weight.layout.panels(), kBlockPanels);
  const int64_t index = task % row_blocks, first_token = task / row_blocks * kBlockTokens;
  const int tokens = std::min<int64_t>(kBlockTokens, activations.tokens - first_token);
  // When memory is the limit, each panel of a block goes on where the last block's ended, since
  // the hardware takes a while to follow a new stream. Otherwise neighbours write faster.
  const bool is_one_stream = activations.is_one_int8_token() && reads_one_stream();
  const bool streams = tokens <= kStreamingTokens && !is_one_stream;
  kernels().multiply(weight, activations,
                     {streams ? index : index * kBlockPanels, streams ? row_blocks : 1, first_token,
                      tokens, bias, out});
}

void multiply(const PackedWeight& weight, const Activations& activations, const Rows& bias,
              const Rows& out) {
  parallel_for(product_tasks(weight.layout, activations.tokens),
               [&](int64_t task) { run_product_task(weight, activations, bias, out, task); });
}

void linear(const PackedWeight& weight, const Rows& x, const Rows& bias,
            const Activations& activations, const Rows& out) {
  const int64_t per_task = ceil_div(kInputsPerTask, weight.layout.columns);
  parallel_for(activations.tokens, per_task, [&](int64_t token) {
    kernels().prepare(weight, x.at(token), x.dtype, activations, token);
  });
  multiply(weight, activations, bias, out);
}

}  // namespace lowbit
