#include "cpu/linear.h"

#include <algorithm>

#include "cpu/dequantize.h"
#include "cpu/matrix_unit.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Below this many inputs, handing a task to another thread costs more than it saves.
constexpr int64_t kInputsPerTask = 16384;
// The sums of the most stay in the second cache, beside the decoded rows.
constexpr int64_t kFewestTransposedTokens = 48, kMostTransposedTokens = 256;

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

// Writes the inputs that one slab's columns multiply, and no others.
void write_transposed(const PackedWeight& weight, int64_t slab, const Rows& x, int tokens,
                      const Rows& out) {
  float* sums = static_cast<float*>(scratch(tokens * kSlabColumns * sizeof(float)));
  kernels().multiply_transposed(weight, slab, x, tokens, sums);
  for (int t = 0; t < tokens; ++t) write_slab(weight, slab, sums + t * kSlabColumns, out, t);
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
  kernels().multiply(
      *weight_, activations_,
      {streams ? index : index * panels_, streams ? row_blocks_ : 1, panels_, first_token, tokens,
       bias_, out_, matrix_unit_takes(weight_->layout.group_size)});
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

void linear_transposed(const PackedWeight& weight, const Rows& x, int64_t tokens, const Rows& out) {
  if (tokens == 0) return;
  for (int64_t t = 0; t < tokens; ++t) clear_unmapped(weight, out, t);
  // Each block of tokens decodes the weight again, so they are cut finer only for idle threads.
  const int64_t slabs = ceil_div(weight.layout.columns, kSlabColumns);
  const int64_t for_threads =
      std::min(ceil_div(2 * thread_count(), slabs), tokens / kFewestTransposedTokens);
  const int64_t size =
      ceil_div(tokens, std::max(ceil_div(tokens, kMostTransposedTokens), for_threads));
  parallel_for(ceil_div(tokens, size) * slabs, [&](int64_t task) {
    const int64_t first = task / slabs * size;
    write_transposed(weight, task % slabs, {x.at(first), x.dtype, x.stride},
                     std::min(size, tokens - first), {out.at(first), out.dtype, out.stride});
  });
}

void project(const PackedWeight& weight, bool transposed, bool quantize_activations, const Rows& x,
             int tokens, const Rows& out) {
  if (transposed) return linear_transposed(weight, x, tokens, out);
  const bool int8 = quantize_activations && weight.layout.is_integer();
  const Activations inputs{scratch(Activations::bytes(weight.layout, tokens, int8)), tokens, int8};
  for (int t = 0; t < tokens; ++t) kernels().prepare(weight, x.at(t), x.dtype, inputs, t);
  const ProductTasks tasks(weight, inputs, {}, out, 1);
  for (int64_t task = 0; task < tasks.count(); ++task) tasks.run(task);
}

}  // namespace lowbit
