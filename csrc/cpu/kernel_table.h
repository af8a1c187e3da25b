// The single-threaded kernels, which the files of simd/ compile once per instruction set.
#pragma once

#include <string>
#include <vector>

#include "cpu/attention.h"
#include "cpu/layout.h"
#include "cpu/recurrence.h"
#include "cpu/row_ops.h"

namespace lowbit {

// A product is cut into blocks of at most this many panels and tokens.
constexpr int kBlockPanels = 4;
constexpr int kBlockRows = kBlockPanels * kPanelRows;
constexpr int kBlockTokens = 192;     // Whole tiles of 3, 4, 6 and 16.
constexpr int kStreamingTokens = 16;  // Up to here, a product has to keep up with memory.

constexpr int kMaxOutliers = 12;  // What one line holds.

// The inputs to a slab that are so large that rounding beside them would bury their neighbours.
// They stay floats, and their codes are 0.
struct Outliers {
  float values[kMaxOutliers];
  uint8_t columns[kMaxOutliers];
};

// A span is a run of inputs that share a scale. Beside integer scales it is the whole slab.
constexpr int kSpanColumns = kMaxGroupSize;

// One token's inputs to one slab.
struct alignas(kLineBytes) Int8Slab {
  int8_t codes[kSlabColumns];
  // Where a group's dot product starts, to account for the zero point. If each row has its own,
  // this is the sum of the codes, for them to multiply.
  int32_t starts[kMaxSlabGroups];
  float scales[kSlabColumns / kSpanColumns];
  int16_t code_sums[kMaxSlabGroups];  // Of each group, which an integer minimum multiplies.
  int outlier_count;                  // In a line that a tile reads anyway.
  alignas(kLineBytes) float sums[kMaxSlabGroups];  // Of its inputs, for any other minimum.
  Outliers outliers;
};

struct alignas(kLineBytes) FloatSlab {
  float values[kSlabColumns];
};

// Inputs in the order that a product reads them: [slab][token] of Int8Slab or FloatSlab.
struct Activations {
  void* slabs;
  int64_t tokens;
  bool int8;

  bool is_one_int8_token() const { return int8 && tokens == 1; }  // It has a kernel of its own.
  static int64_t bytes(const Layout& layout, int64_t tokens, bool int8) {
    const int64_t slabs = tokens * ceil_div(layout.columns, kSlabColumns);
    return slabs * (int8 ? sizeof(Int8Slab) : sizeof(FloatSlab));
  }
};

struct ProductBlock {
  int64_t first_panel;
  int64_t panel_stride;  // Between the block's panels. Those past the last are skipped.
  int panels = kBlockPanels;
  int64_t first_token = 0;
  int tokens = 0;
  Rows bias = {};  // One row, or no data.
  Rows out = {};   // The whole output: the block writes its own tokens and columns.
  bool uses_matrix_unit = false;
};

enum class Nonlinearity { kSilu, kGelu, kGeluTanh, kReluSquared, kClampedSwiglu };

struct KernelTable {
  void (*to_float)(const void* from, DType dtype, int64_t count, float* to);
  void (*from_float)(const float* from, int64_t count, DType dtype, void* to);

  // Stores `row` (layout.inputs values) as token `token` of `activations`.
  void (*prepare)(const PackedWeight& weight, const void* row, DType dtype,
                  const Activations& activations, int64_t token);
  void (*multiply)(const PackedWeight& weight, const Activations& activations,
                   const ProductBlock& block);

  // sums[token][kSlabColumns] = x @ weight, for the packed columns of one slab.
  void (*multiply_transposed)(const PackedWeight& weight, int64_t slab, const Rows& x, int tokens,
                              float* sums);

  // out = matrix @ x, where the matrix has as many columns as its stride.
  void (*multiply_plain)(const Rows& matrix, int64_t rows, const float* x, float* out);

  // Writes the values of one slab as [kPanelRows][kSlabColumns].
  void (*decode)(const PackedWeight& weight, int64_t panel, int64_t slab, float* values);

  // up = f(gate) * up, or f(up) without a gate. Both have room up to a multiple of kPanelRows.
  void (*activate)(Nonlinearity f, const float* gate, int64_t count, float* up);

  // to = exp(from - largest), where no value is above `largest`.
  void (*exponentiate)(const float* from, int64_t count, float largest, float* to);

  void (*attend)(const Attention& attention, const AttentionTile& tile);
  void (*merge_segments)(const Attention& attention, const AttentionTile& tile, int row,
                         int column);
  // `to` has room up to a multiple of kKeyPanel.
  void (*widen_latent)(const char* from, CacheType type, int size, float* to);
  // Writes scores[begin] to scores[end - 1].
  void (*score_keys)(const IndexQuery& query, int32_t begin, int32_t end, float* scores);
  void (*recur)(const Recurrence& layer, const RecurrentTask& task);
  void (*run_row)(const RowInstruction& instruction, const Frame& frame);
};

// The instruction sets that this CPU runs, slowest first.
std::vector<std::string> supported_isas();
std::string active_isa();
void select_isa(const std::string& name);

const KernelTable& kernels();

// Whether a thread reads one token's weights as a single stream. The result is the same either way.
bool reads_one_stream();
void set_reads_one_stream(bool one);

}  // namespace lowbit
