// int4 weights times 16-bit activations on tensor cores.
//
// The weights are the mma's 16-row operand, so 8 tokens fill an instruction. It multiplies the
// exact integers code - zero, and each step's sum is then scaled in fp32: no scale and no weight is
// ever rounded. A dot product does not care about the order of its terms, so a lane takes 8
// consecutive columns of both operands, and neither needs a shuffle.
#include "cuda/launch.cuh"
#include "cuda/w4a16_stage.cuh"

namespace lowbit::cuda {
namespace {

// Two pipelines fit in 100 KiB up to 16 tokens, and one always.
constexpr int stage_count(int octets) { return octets == 8 ? 3 : 4; }

// Sets the budget of registers. Left to guess, ptxas spills a few to fit one more block.
constexpr int resident_blocks(int octets) { return octets <= 2 ? 3 : 2; }

// A lane's results for two tokens and four consecutive rows.
struct Sums {
  float by_mma[2][4];

  LOWBIT_DEVICE float& at(int token, int row) { return by_mma[row / 2][row % 2 * 2 + token]; }
};

// A float whose last bit is worth 1, so that setting its low bits adds an integer: 1024 and 128.
template <DType kType>
constexpr uint32_t kCarrier = kType == DType::kF16 ? 0x64006400 : 0x43004300;
template <DType kType>
constexpr uint32_t kOnes = kType == DType::kF16 ? 0x3c003c00 : 0x3f803f80;
constexpr uint32_t kSigns = 0x80008000, kBothHalves = 0x00010001;

// Adds one chunk's products of integers and, for minimums, its sums of x.
template <DType kType, int kOctets, Scaling kScaling>
LOWBIT_DEVICE void multiply_chunk(const Stage<kOctets, kScaling>& stage, int chunk, uint32_t zeros,
                                  Sums (&products)[kOctets], float (&x_sums)[kOctets][4]) {
  const int group = threadIdx.x % kWarp / 4, word = threadIdx.x % 4;
  const Unit words = stage.codes[threadIdx.x / kWarp][chunk][code_slot(word, group)];
  uint32_t integers[2][2][4];  // [half of the word][pair of rows], as an mma takes them.
  LOWBIT_UNROLL for (int row = 0; row < 4; ++row) {
    const uint32_t minus_zero = (kCarrier<kType> | kSigns) + (zeros >> 8 * row & 255) * kBothHalves;
    LOWBIT_UNROLL for (int pair = 0; pair < 4; ++pair) {
      const uint32_t codes =
          mask_and_set(words[row] >> 4 * pair, 15 * kBothHalves, kCarrier<kType>);
      integers[pair / 2][row / 2][pair % 2 * 2 + row % 2] =
          fma_pair<kType>(codes, kOnes<kType>, minus_zero);
    }
  }
  LOWBIT_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
    const Unit x = stage.x[octet * kOctetTokens + group][x_slot(group, chunk * 4 + word)];
    LOWBIT_UNROLL for (int half = 0; half < 2; ++half) {
      LOWBIT_UNROLL for (int rows = 0; rows < 2; ++rows) {
        mma<kType>(products[octet].by_mma[rows], integers[half][rows], x[2 * half],
                   x[2 * half + 1]);
      }
      if constexpr (kScaling == Scaling::kFineWithMinimums) {
        const uint32_t ones[4] = {kOnes<kType>, kOnes<kType>, kOnes<kType>, kOnes<kType>};
        mma<kType>(x_sums[octet], ones, x[2 * half], x[2 * half + 1]);
      }
    }
  }
}

template <DType kType, int kOctets, Scaling kScaling>
LOWBIT_DEVICE void multiply_stage(const Stage<kOctets, kScaling>& stage, const Int4Weight& weight,
                                  Sums (&sums)[kOctets]) {
  constexpr int kSteps = Stage<kOctets, kScaling>::kSteps, kStepChunks = kChunks / kSteps;
  // Interleaving the steps of 64 tokens would spill registers.
  LOWBIT_PRAGMA(unroll(kOctets == 8 ? 1 : kSteps))
  for (int step = 0; step < kSteps; ++step) {
    // 32, 64 and 128 columns give shifts of 0, 1 and 2.
    const int cell = (step >> weight.step / 64) * kBlockRows + threadIdx.x / 4 * 4;
    const uint32_t zeros = weight.zeros == kAbsent
                               ? weight.zero * 0x01010101u
                               : load_vector<uint32_t, 1>(stage.zeros + cell)[0];
    Sums products[kOctets] = {};
    float x_sums[kOctets][4] = {};
    LOWBIT_UNROLL for (int chunk = 0; chunk < kStepChunks; ++chunk) {
      multiply_chunk<kType>(stage, step * kStepChunks + chunk, zeros, products, x_sums);
    }
    const auto factors = [&](const float* grid, DType type, int64_t outer) {
      const bool has_outer = kScaling != Scaling::kCoarse && outer != kAbsent;
      const Unit* after = has_outer ? reinterpret_cast<const Unit*>(grid) + kInnerUnits : nullptr;
      return load_factors(grid, cell, type, after, cell % kBlockRows);
    };
    const auto scales = factors(stage.scales, weight.scale_type, weight.outer_scales);
    Vector<float, 4> minimums;
    if constexpr (kScaling == Scaling::kFineWithMinimums) {
      minimums = factors(stage.minimums, weight.minimum_type, weight.outer_minimums);
    }
    LOWBIT_UNROLL for (int i = 0; i < kOctets * 8; ++i) {
      const int octet = i / 8, token = i / 4 % 2, row = i % 4;
      sums[octet].at(token, row) += scales[row] * products[octet].at(token, row);
      if constexpr (kScaling == Scaling::kFineWithMinimums) {
        sums[octet].at(token, row) += minimums[row] * x_sums[octet][token];
      }
    }
  }
}

LOWBIT_DEVICE void store_outputs(const Int4Product& product, int route, int row,
                                 Vector<float, 4> values) {
  const Rows &out = product.out, &bias = product.bias;
  const int count = product.weight.rows - row;
  const int64_t index = route * out.stride + row;
  LOWBIT_UNROLL for (int i = 0; i < 4; ++i) {
    if (bias.data && i < count) values[i] += load_floats<1>(bias.data, row + i, bias.dtype)[0];
  }
  if (count >= 4 && index % 4 == 0) return store_floats(out.data, index, out.dtype, values);
  LOWBIT_UNROLL for (int i = 0; i < 4; ++i) {
    if (i < count) store_floats<1>(out.data, index + i, out.dtype, {values[i]});
  }
}

LOWBIT_DEVICE float* partials_at(const Int4Product& product, int split, int route, int row) {
  const int64_t line = int64_t(split) * product.tokens + route;
  return product.partials + line * product.weight.padded_rows + row;
}

// The bytes of the weight that multiplies a tile of tokens, or null if this call has none for it.
LOWBIT_DEVICE const uint8_t* weight_for(const Int4Product& product, int tile) {
  const Routes& routes = product.routes;
  if (!routes.slots) return product.weight.data;
  const int expert = routes.experts[tile];
  if (expert < 0 || expert >= routes.expert_count) return nullptr;
  const int64_t offset = routes.table[2 * expert], layout = routes.table[2 * expert + 1];
  const bool is_ours = layout == routes.layout && 0 <= offset && offset <= routes.last_offset;
  return is_ours && offset % 16 == 0 ? product.weight.data + offset : nullptr;
}

template <DType kType, int kOctets, Scaling kScaling>
__global__ void __launch_bounds__(kProductThreads, resident_blocks(kOctets))
    w4a16_kernel(const Int4Product product) {
  constexpr int kStages = stage_count(kOctets);
  if (product.splits > 1) allow_next_launch();
  const Int4Weight& weight = product.weight;
  // Rows change fastest, so that the blocks that run together share tokens and an expert in L2.
  const int row_blocks = (weight.padded_rows + kBlockRows - 1) / kBlockRows;
  const int split = blockIdx.x / row_blocks % product.splits;
  const int token_tile = blockIdx.x / row_blocks / product.splits;
  const int all_stages = weight.columns / kStageColumns;
  const Tile tile{weight_for(product, token_tile), int(blockIdx.x % row_blocks * kBlockRows),
                  token_tile * kOctets * kOctetTokens, split * all_stages / product.splits};
  if (!tile.data) return;
  const int count = (split + 1) * all_stages / product.splits - tile.first_stage;
  const int row = tile.first_row + threadIdx.x / 4 * 4;

  auto* stages = reinterpret_cast<Stage<kOctets, kScaling>*>(shared_memory());
  const StageCopier<kOctets, kScaling> copier(product, tile);
  LOWBIT_UNROLL for (int i = 0; i < kStages - 1; ++i) {
    if (i < count) copier.copy(stages[i], i);
    commit_copies();
  }
  Sums sums[kOctets] = {};
  for (int i = 0; i < count; ++i) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // Stage i has arrived for all, and all have left the one that is refilled.
    if (const int next = i + kStages - 1; next < count) copier.copy(stages[next % kStages], next);
    commit_copies();
    if (row < weight.padded_rows) multiply_stage<kType>(stages[i % kStages], weight, sums);
  }

  if (row >= weight.padded_rows) return;
  LOWBIT_UNROLL for (int i = 0; i < kOctets * 2; ++i) {
    const int octet = i / 2, token = i % 2;
    const int slot = tile.first_slot + octet * kOctetTokens + threadIdx.x % 4 * 2 + token;
    const int route = route_at(product, slot);
    if (route < 0) continue;
    Vector<float, 4> values;
    LOWBIT_UNROLL for (int r = 0; r < 4; ++r) values[r] = sums[octet].at(token, r);
    if (product.splits == 1) {
      store_outputs(product, route, row, values);
    } else {
      store_vector(partials_at(product, split, route, row), values);
    }
  }
}

constexpr int kSumThreads = 128;

// A second launch instead of atomics or locks: a fixed order, and no state between calls. It goes
// by slots, since other calls own the routes of experts in other layouts.
__global__ void __launch_bounds__(kSumThreads) sum_splits_kernel(const Int4Product product) {
  wait_for_previous_launch();
  const int row_blocks = (product.weight.padded_rows / 4 + kSumThreads - 1) / kSumThreads;
  const int slot = blockIdx.x / row_blocks;
  const int row = (blockIdx.x % row_blocks * kSumThreads + threadIdx.x) * 4;
  if (row >= product.weight.rows || !weight_for(product, slot / product.tile_tokens)) return;
  const int route = route_at(product, slot);
  if (route < 0) return;
  Vector<float, 4> sums{};
  for (int split = 0; split < product.splits; ++split) {
    const auto part = load_vector<float, 4>(partials_at(product, split, route, row));
    LOWBIT_UNROLL for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
  store_outputs(product, route, row, sums);
}

template <DType kType, int kOctets, Scaling kScaling>
void launch_product(const Int4Product& product, Stream stream) {
  constexpr int kBytes = stage_count(kOctets) * sizeof(Stage<kOctets, kScaling>);
  static_assert(kBytes <= 99 << 10, "the most that sm_86 and sm_89 give a block");
  const int64_t blocks =
      ceil_div(product.weight.padded_rows, kBlockRows) * product.splits * product.tiles;
  launch(w4a16_kernel<kType, kOctets, kScaling>, {stream, blocks, kProductThreads, kBytes},
         product);
}

template <DType kType, int kOctets>
void choose_scaling(const Int4Product& product, Stream stream) {
  if (product.weight.minimums != kAbsent) {
    launch_product<kType, kOctets, Scaling::kFineWithMinimums>(product, stream);
  } else if (product.weight.step < kStageColumns || product.weight.outer_scales != kAbsent) {
    launch_product<kType, kOctets, Scaling::kFine>(product, stream);
  } else {
    launch_product<kType, kOctets, Scaling::kCoarse>(product, stream);
  }
}

template <DType kType>
void choose_tile(const Int4Product& product, Stream stream) {
  switch (product.tile_tokens / kOctetTokens) {
    case 1: return choose_scaling<kType, 1>(product, stream);
    case 2: return choose_scaling<kType, 2>(product, stream);
    case 4: return choose_scaling<kType, 4>(product, stream);
    default: return choose_scaling<kType, 8>(product, stream);
  }
}

}  // namespace

void multiply(const Int4Product& product, Stream stream) {
  (product.x.dtype == DType::kF16 ? choose_tile<DType::kF16> : choose_tile<DType::kBF16>)(product,
                                                                                          stream);
  if (product.splits == 1) return;
  const int64_t slots =
      product.routes.slots ? int64_t(product.tiles) * product.tile_tokens : product.tokens;
  const int64_t blocks = slots * ceil_div(product.weight.padded_rows / 4, kSumThreads);
  launch(sum_splits_kernel, {stream, blocks, kSumThreads, 0, true}, product);
}

}  // namespace lowbit::cuda
