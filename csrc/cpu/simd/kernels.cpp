// The table of an instruction set, with the kernels that are quick to compile.
#include "cpu/simd/activations.h"
#include "cpu/simd/attention_merge.h"
#include "cpu/simd/convolution.h"
#include "cpu/simd/delta_rule.h"
#include "cpu/simd/latents.h"
#include "cpu/simd/nonlinearity.h"
#include "cpu/simd/parts.h"
#include "cpu/simd/plain_product.h"
#include "cpu/simd/row_kernels.h"
#include "cpu/simd/state_space.h"

namespace lowbit::LOWBIT_ISA {
namespace {

template <DType Type>
void write_panel(const PackedWeight& weight, const ProductBlock& block, int64_t panel,
                 const float* sums) {
  const int64_t first_row = panel * kPanelRows;
  const int rows = std::min<int64_t>(kPanelRows, weight.layout.rows - first_row);
  const uint8_t* row_scales = weight.row_scales(panel);
  float bias[kPanelRows] = {};
  if (block.bias.data) to_float(block.bias.at(0, first_row), block.bias.dtype, rows, bias);
  for (int token = 0; token < block.tokens; ++token, sums += kBlockRows) {
    char whole[kPanelRows * size_of(Type)];
    LOWBIT_UNROLL for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      const Floats scales = load<Floats>(row_scales + lane * sizeof(float));
      store_floats<Type>(whole + lane * size_of(Type),
                         fma(load<Floats>(sums + lane), scales, load<Floats>(bias + lane)));
    }
    void* out = block.out.at(block.first_token + token, first_row);
    if (rows == kPanelRows) {
      std::memcpy(out, whole, sizeof(whole));  // A constant size makes it one vector store.
    } else {
      std::memcpy(out, whole, rows * size_of(Type));
    }
  }
}

void write_block(const PackedWeight& weight, const ProductBlock& block, const float* sums) {
  for (int p = 0; p < block.panels; ++p) {
    const int64_t panel = block.first_panel + p * block.panel_stride;
    if (panel >= weight.layout.panels()) return;
    with_dtype(block.out.dtype,
               [&](auto type) { write_panel<type>(weight, block, panel, sums + p * kPanelRows); });
  }
}

void multiply(const PackedWeight& weight, const Activations& activations,
              const ProductBlock& block) {
  alignas(kLineBytes) float sums[kBlockTokens * kBlockRows];
  std::fill_n(sums, block.tokens * kBlockRows, 0.0f);
  if (!activations.int8) {
    LOWBIT_FLOAT_ISA::multiply_floats(weight, activations, block, sums);
  } else if (!stream_int8(weight, activations, block, sums)) {
    multiply_int8(weight, activations, block, sums);
  }
  write_block(weight, block, sums);
}

void run_rule(const Recurrence& layer, const RecurrentTask& task) {
  switch (layer.rule) {
    case Rule::kConvolution:
    case Rule::kSiluConvolution: return convolve(layer, task);
    case Rule::kDeltaRule: return run_delta_rule(layer, task);
    case Rule::kStateSpace: return run_state_space(layer, task);
  }
}

}  // namespace

extern const KernelTable table = {to_float,
                                  from_float,
                                  prepare,
                                  multiply,
                                  LOWBIT_FLOAT_ISA::multiply_transposed,
                                  multiply_plain,
                                  LOWBIT_FLOAT_ISA::decode,
                                  activate,
                                  exponentiate,
                                  LOWBIT_FLOAT_ISA::attend,
                                  merge_segments,
                                  widen_latent,
                                  score_keys,
                                  run_rule,
                                  run_row};

}  // namespace lowbit::LOWBIT_ISA
