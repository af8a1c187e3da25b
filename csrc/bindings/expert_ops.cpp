// torch.ops.lowbit: moe and dequant_int4.
#include <map>

#include "bindings/memory.h"
#include "bindings/nibbles.h"
#include "bindings/packed.h"
#include "cpu/moe.h"
#include "cpu/nibbles.h"

namespace lowbit {
namespace {

// One projection of every expert. A row of the table is an offset into the data and an index into
// the layouts, both negative for an expert that is on another rank.
class Stack {
 public:
  Stack(const Tensor& data, const Tensor& table, const LayoutFields& layouts, int64_t experts)
      : bytes_(data.numel()),
        data_(as_array<uint8_t>(data, "the experts' data", ScalarType::Byte, bytes_)),
        table_(as_array<int64_t>(table, "the experts' table", ScalarType::Long, 2 * experts)),
        layouts_(layouts) {}

  bool holds(int64_t expert) const { return table_[2 * expert] >= 0; }

  PackedWeight at(int64_t expert) const {
    const int64_t offset = table_[2 * expert], index = table_[2 * expert + 1];
    require(0 <= index && size_t(index) < layouts_.size() / kLayoutFields, "expert ", expert,
            " has no layout");
    const auto fields = layouts_.begin() + index * kLayoutFields;
    const Layout layout = as_layout({fields, fields + kLayoutFields});
    require(0 <= offset && offset <= bytes_ - layout.bytes(), "expert ", expert,
            " is outside its data");
    return {layout, data_ + offset};
  }

 private:
  int64_t bytes_;
  const uint8_t* data_;
  const int64_t* table_;
  const LayoutFields& layouts_;
};

// A negative id is a padding token's.
std::map<int64_t, std::vector<Route>> routes_by_expert(const Tensor& weights, const Tensor& ids,
                                                       int64_t tokens, int64_t experts) {
  require(ids.dim() == 2 && ids.size(0) == tokens, "topk_ids must have a row for each token");
  const int64_t count = ids.numel(), chosen = ids.size(1);
  const int64_t* id = as_array<int64_t>(ids, "topk_ids", ScalarType::Long, count);
  const float* weight = as_array<float>(weights, "topk_weights", ScalarType::Float, count);
  std::map<int64_t, std::vector<Route>> routes;
  for (int64_t i = 0; i < count; ++i) {
    require(id[i] < experts, "topk_ids names expert ", id[i], " of ", experts);
    if (id[i] >= 0) routes[id[i]].push_back({i / chosen, weight[i]});
  }
  return routes;
}

void check_shapes(const Expert& expert, int64_t id, int64_t hidden) {
  const Layout &gate = expert.gate.layout, &up = expert.up.layout, &down = expert.down.layout;
  const bool gate_fits = !expert.gate.data || (gate.inputs == hidden && gate.rows == up.rows);
  require(gate_fits && up.inputs == hidden && down.inputs == up.rows && down.rows == hidden,
          "the projections of expert ", id, " do not fit each other and a hidden size of ", hidden);
}

Tensor moe_op(Tensor x, Tensor topk_weights, Tensor topk_ids, OptionalTensor gate_data,
              OptionalTensor gate_table, LayoutFields gate_layouts, Tensor up_data, Tensor up_table,
              LayoutFields up_layouts, Tensor down_data, Tensor down_table,
              LayoutFields down_layouts, int64_t nonlinearity, bool quantize_activations) {
  require(x.dim() == 2 && up_table.dim() == 2, "x and the experts' tables must be matrices");
  require(gate_data.has_value() == gate_table.has_value(), "the gate needs its data and its table");
  require(0 <= nonlinearity && nonlinearity <= int(Nonlinearity::kReluSquared),
          "unknown nonlinearity");
  const int64_t tokens = x.size(0), hidden = x.size(1), experts = up_table.size(0);
  const Stack up(up_data, up_table, up_layouts, experts);
  const Stack down(down_data, down_table, down_layouts, experts);
  const auto gate = gate_data ? std::optional(Stack(*gate_data, *gate_table, gate_layouts, experts))
                              : std::nullopt;
  Tensor out = new_tensor({tokens, hidden}, x.scalar_type());
  Mixture mixture{{},     as_rows(x, "x", hidden),    as_rows(out, "out", hidden), tokens,
                  hidden, Nonlinearity(nonlinearity), quantize_activations};
  for (auto& [id, routes] : routes_by_expert(topk_weights, topk_ids, tokens, experts)) {
    if (!up.holds(id)) continue;
    mixture.experts.push_back(
        {gate ? gate->at(id) : PackedWeight{}, up.at(id), down.at(id), std::move(routes)});
    check_shapes(mixture.experts.back(), id, hidden);
  }
  mix_experts(mixture, scratch(mixture_scratch_bytes(mixture)));
  return out;
}

Tensor dequant_int4_op(Tensor qweight, Tensor scales, OptionalTensor zeros, bool is_signed) {
  const Nibbles weight = as_nibbles(qweight, scales, zeros, is_signed);
  Tensor out = new_tensor({weight.experts, weight.rows, weight.columns}, scales.scalar_type());
  dequantize_nibbles(weight, {out.data_ptr(), weight.scales.dtype, weight.columns});
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lowbit, CPU, m) {
  m.impl("moe", TORCH_BOX(&moe_op));
  m.impl("dequant_int4", TORCH_BOX(&dequant_int4_op));
}

}  // namespace lowbit
