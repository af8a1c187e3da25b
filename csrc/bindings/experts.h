// A layer of experts as operators receive it.
#pragma once

#include <map>

#include "bindings/memory.h"
#include "bindings/packed.h"
#include "cpu/moe.h"

namespace lowbit {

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
  LayoutFields layouts_;
};

// The caller keeps the tensors alive.
class ExpertLayer {
 public:
  ExpertLayer(const OptionalTensor& gate_data, const OptionalTensor& gate_table,
              const LayoutFields& gate_layouts, const Tensor& up_data, const Tensor& up_table,
              const LayoutFields& up_layouts, const Tensor& down_data, const Tensor& down_table,
              const LayoutFields& down_layouts, int64_t nonlinearity, bool quantize_activations,
              const OptionalTensor& biases)
      : experts_(up_table.numel() / 2),
        up_(up_data, up_table, up_layouts, experts_),
        down_(down_data, down_table, down_layouts, experts_),
        nonlinearity_(Nonlinearity(nonlinearity)),
        quantize_activations_(quantize_activations) {
    require(gate_data.has_value() == gate_table.has_value(),
            "the gate needs its data and its table");
    require(0 <= nonlinearity && nonlinearity <= int(Nonlinearity::kClampedSwiglu),
            "unknown nonlinearity");
    require(gate_data || nonlinearity_ != Nonlinearity::kClampedSwiglu,
            "clamped_swiglu needs a gate");
    if (biases) {
      require(biases->dim() == 2 && biases->size(0) == experts_,
              "biases must have a row for each expert");
      bias_count_ = biases->size(1);
      biases_ = as_rows(*biases, "biases", bias_count_);
    }
    if (gate_data) gate_.emplace(*gate_data, *gate_table, gate_layouts, experts_);
  }

  // choose(token, i) gives the id and the weight of a token's i-th expert. A negative id is none.
  template <class Choose>
  void run(const Rows& x, const Rows& out, int64_t tokens, int64_t hidden, int64_t chosen,
           const Choose& choose) const {
    std::map<int64_t, std::vector<Route>> routes_by_expert;
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < chosen; ++i) {
        const std::pair<int64_t, float> choice = choose(token, i);
        require(choice.first < experts_, "topk_ids names expert ", choice.first, " of ", experts_);
        if (choice.first >= 0) routes_by_expert[choice.first].push_back({token, choice.second});
      }
    }
    Mixture mixture{{}, x, out, tokens, hidden, nonlinearity_, quantize_activations_};
    for (auto& [id, routes] : routes_by_expert) {
      if (!up_.holds(id)) continue;
      const Rows biases = biases_.data ? Rows{biases_.at(id), biases_.dtype} : Rows{};
      mixture.experts.push_back({gate_ ? gate_->at(id) : PackedWeight{}, up_.at(id), down_.at(id),
                                 std::move(routes), biases});
      check_shapes(mixture.experts.back(), id, hidden);
    }
    mix_experts(mixture);
  }

 private:
  void check_shapes(const Expert& expert, int64_t id, int64_t hidden) const {
    const Layout &gate = expert.gate.layout, &up = expert.up.layout, &down = expert.down.layout;
    const bool gate_fits = !expert.gate.data || (gate.inputs == hidden && gate.rows == up.rows);
    require(gate_fits && up.inputs == hidden && down.inputs == up.rows && down.rows == hidden,
            "the projections of expert ", id, " do not fit each other and a hidden size of ",
            hidden);
    const int64_t outputs = (gate_ ? 2 : 1) * up.rows + hidden;
    require(bias_count_ < 0 || bias_count_ == outputs, "biases must have ", outputs, " columns");
  }

  int64_t experts_;
  std::optional<Stack> gate_;
  Stack up_, down_;
  Nonlinearity nonlinearity_;
  bool quantize_activations_;
  Rows biases_;
  int64_t bias_count_ = -1;
};

}  // namespace lowbit
