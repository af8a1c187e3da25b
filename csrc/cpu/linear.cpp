#include "cpu/linear.h"

#include <algorithm>

#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Below this many inputs, handing a task to another thread costs more than it saves.
constexpr int64_t kInputsPerTask = 16384;

// Narrow blocks are slower, so they are for a few tokens where wide ones would leave threads idle.
int choose_panels(const Layout& layout, const Activations& activations, int threads) {
  if (!activations.int8 || activations.tokens > kStreamingTokens) return kBlockPanels;
  const auto busiest = [&](int panels) {
    return panels * ceil_div(layout.panels(), panels * threads);
  };
  int panels = kBlockPanels;
  while (5 * busiest(panels) > 6 * busiest(1)) panels /= 2;
  return panels;
}

}  // namespace

ProductTasks::ProductTasks(const PackedWeight& weight, const Activations& activations,
                           const Rows& bias, const Rows& out, int threads)
    : weight_(&weight),
      activations_(activations),
      bias_(bias),
      out_(out),
      panels_(choose_panels(weight.layout, activations, threads)),
      row_blocks_(ceil_div(weight.layout.panels(), panels_)) {}

void ProductTasks::run(int64_t task) const {
  const int64_t index = task % row_blocks_, first_token = task / row_blocks_ * kBlockTokens;
  const int tokens = std::min<int64_t>(kBlockTokens, activations_.tokens - first_token);
  // When memory is the limit, each panel of a block goes on where the last block's ended, since
  // the hardware takes a while to follow a new stream. Otherwise neighbours write faster.
  const bool is_one_stream =
      activations_.is_one_int8_token() && (reads_one_stream() || panels_ < kBlockPanels);
  const bool streams = tokens <= kStreamingTokens && !is_one_stream;
  kernels().multiply(*weight_, activations_,
                     {streams ? index : index * panels_, streams ? row_blocks_ : 1, panels_,
                      first_token, tokens, bias_, out_});
}

void multiply(const PackedWeight& weight, const Activations& activations, const Rows& bias,
              const Rows& out) {
  const ProductTasks tasks(weight, activations, bias, out, thread_count());
  parallel_for(tasks.count(), [&](int64_t task) { tasks.run(task); });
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
