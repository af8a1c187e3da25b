// A layer of experts as operators receive it.
#pragma once

#include "bindings/memory.h"
#include "bindings/packed.h"
#include "cpu/moe.h"

namespace lowbit {

// One projection of every expert, or an absent gate. A row of the table is an offset into the data
// and an index into the layouts, both negative for an expert that is on another rank.
class Stack {
 public:
  Stack(const OptionalTensor& data, const OptionalTensor& table, const LayoutFields& layouts)
      : experts_(table ? table->numel() / 2 : 0),
        bytes_(data ? data->numel() : 0),
        data_(as_array<uint8_t>(data, "the experts' data", ScalarType::Byte, bytes_)),
        table_(as_array<int64_t>(table, "the experts' table", ScalarType::Long, 2 * experts_)),
        layouts_(layouts) {
    require(data ? experts_ > 0 : !table, "a stack needs its data, and a table with rows");
  }

  int64_t experts() const { return experts_; }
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
  int64_t experts_, bytes_;
  const uint8_t* data_;
  const int64_t* table_;
  LayoutFields layouts_;
};

// An expert that takes every token, after the token's own.
struct SharedExpert {
  PackedWeight gate, up, down;
  float weight;
};

// The caller keeps the tensors alive.
class ExpertLayer {
 public:
  ExpertLayer(Stack gate, Stack up, Stack down, const std::string& nonlinearity,
              bool quantize_activations, const OptionalTensor& biases)
      : gate_(std::move(gate)),
        up_(std::move(up)),
        down_(std::move(down)),
        quantize_activations_(quantize_activations) {
    require(down_.experts() == up_.experts() && (!is_gated() || gate_.experts() == up_.experts()),
            "the projections must have as many experts as each other");
    require(kNonlinearities.contains(nonlinearity), "unknown nonlinearity ", nonlinearity);
    nonlinearity_ = kNonlinearities.at(nonlinearity);
    require(is_gated() || nonlinearity != "clamped_swiglu", "clamped_swiglu needs a gate");
    if (biases) {
      require(biases->dim() == 2 && biases->size(0) == up_.experts(),
              "biases must have a row for each expert");
      bias_count_ = biases->size(1);
      biases_ = as_rows(*biases, "biases", bias_count_);
    }
  }

  void share(const SharedExpert& expert) {
    require(is_gated() && !biases_.data, "a shared expert needs a gate, and no biases");
    shared_ = expert;
  }

  // choose(token, i) gives the id and the weight of a token's i-th expert. A negative id is none.
  template <class Choose>
  void run(const Rows& x, const Rows& out, int64_t tokens, int64_t hidden, int64_t chosen,
           const Choose& choose) const {
    std::map<int64_t, std::vector<Route>> routes_by_expert;
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < chosen; ++i) {
        const auto [id, weight] = choose(token, i);
        require(id < up_.experts(), "topk_ids names expert ", id, " of ", up_.experts());
        if (id >= 0) routes_by_expert[id].push_back({token, weight});
      }
    }
    Mixture mixture{{}, x, out, tokens, hidden, nonlinearity_, quantize_activations_};
    for (auto& [id, routes] : routes_by_expert) {
      if (!up_.holds(id)) continue;
      const Rows biases = biases_.data ? Rows{biases_.at(id), biases_.dtype} : Rows{};
      const PackedWeight gate = is_gated() ? gate_.at(id) : PackedWeight{};
      mixture.experts.push_back({gate, up_.at(id), down_.at(id), std::move(routes), biases});
      check_shapes(mixture.experts.back(), id, hidden);
    }
    if (shared_ && tokens > 0) {
      std::vector<Route> all(tokens);
      for (int64_t token = 0; token < tokens; ++token) all[token] = {token, shared_->weight};
      mixture.experts.push_back({shared_->gate, shared_->up, shared_->down, std::move(all), {}});
      check_shapes(mixture.experts.back(), up_.experts(), hidden);
    }
    mix_experts(mixture);
  }

 private:
  bool is_gated() const { return gate_.experts() > 0; }

  void check_shapes(const Expert& expert, int64_t id, int64_t hidden) const {
    const Layout &gate = expert.gate.layout, &up = expert.up.layout, &down = expert.down.layout;
    const bool gate_fits = !is_gated() || (gate.inputs == hidden && gate.rows == up.rows);
    require(gate_fits && up.inputs == hidden && down.inputs == up.rows && down.rows == hidden,
            "the projections of expert ", id, " do not fit each other and a hidden size of ",
            hidden);
    const int64_t outputs = (is_gated() ? 2 : 1) * up.rows + hidden;
    require(bias_count_ < 0 || bias_count_ == outputs, "biases must have ", outputs, " columns");
  }

  Stack gate_, up_, down_;
  Nonlinearity nonlinearity_;
  bool quantize_activations_;
  std::optional<SharedExpert> shared_;
  Rows biases_;
  int64_t bias_count_ = -1;
};

}  // namespace lowbit
