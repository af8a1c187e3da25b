// The Python class Plan, and torch.ops.lowbit_plan: keep and run.
//
// A step's inputs and outputs are addresses, each an offset times 4 plus its Space. Its tensors are
// the numbers that `keep` gave them, which also holds them for as long as the plan lives.
#include "bindings/plan_builder.h"

#include <pybind11/stl.h>

#include <mutex>

#include "bindings/adapters.h"
#include "bindings/attention.h"
#include "bindings/experts.h"
#include "bindings/gated_delta.h"
#include "cpu/plan.h"

namespace lowbit {
namespace {

using Addresses = std::vector<int64_t>;
using Kept = int64_t;
using OptionalKept = std::optional<Kept>;

constexpr size_t kTensorsPerGroup = 4;

class PlanBuilder : public std::enable_shared_from_this<PlanBuilder> {
 public:
  PlanBuilder(std::vector<float> constants, int64_t kept_floats, int64_t temporary_floats)
      : sizes_{std::ssize(constants), kept_floats, temporary_floats},
        plan_(std::move(constants), temporary_floats) {
    for (const int64_t size : sizes_) require(0 <= size && size <= kMaxSize, "a plan is too large");
  }

  // Operators name a plan by a number, and keep it alive while they run.
  int64_t new_handle() {
    std::lock_guard lock(handles_mutex_);
    handles_.push_back(weak_from_this());
    return handles_.size() - 1;
  }

  static std::shared_ptr<PlanBuilder> at(int64_t handle) {
    std::lock_guard lock(handles_mutex_);
    const auto plan = size_t(handle) < handles_.size() ? handles_[handle].lock() : nullptr;
    require(plan != nullptr, "no plan has the handle ", handle);
    return plan;
  }

  Kept keep(Tensor tensor) {
    tensors_.push_back(std::move(tensor));
    return tensors_.size() - 1;
  }

  // A run has two inputs. Bits 0 and 1 of its `repeats` say which of them are single values.
  void rows(Addresses in, Addresses out, int op, std::vector<int> counts,
            std::vector<int> repeats) {
    require(0 <= op && op <= int(RowOp::kLargest), "unknown row operation");
    std::vector<Run> runs;
    int64_t results = 0;
    for (size_t i = 0; i < counts.size(); ++i) {
      require(counts[i] > 0 && (RowOp(op) < RowOp::kSum || repeats.at(i) == 0),
              "a run must have values, and a reduction cannot repeat one");
      const auto operand = [&](int side) {
        const bool single = repeats.at(i) >> side & 1;
        return Operand{place(in.at(2 * i + side), single ? 1 : counts[i]), single};
      };
      runs.push_back({counts[i], operand(0), operand(1)});
      results += RowOp(op) >= RowOp::kSum ? 1 : counts[i];
    }
    plan_.add_rows({RowOp(op), place(out.at(0), results), runs});
  }

  void linear(Addresses in, Addresses out, Kept packed, LayoutFields fields, OptionalKept bias,
              bool quantize_activations) {
    const PackedWeight weight = as_weight(tensor(packed), fields);
    const Layout& layout = weight.layout;
    plan_.add_linear(weight, as_bias(tensor(bias), layout),
                     quantize_activations && layout.is_integer(), place(in.at(0), layout.inputs),
                     kept_place(out.at(0), layout.rows));
  }

  void embedding(Addresses in, Addresses out, Kept packed, LayoutFields fields) {
    const PackedWeight weight = as_weight(tensor(packed), fields);
    plan_.add_embedding(weight, place(in.at(0), 1), place(out.at(0), weight.layout.inputs));
  }

  void lookup(Addresses in, Addresses out, Kept table, int64_t columns) {
    const Rows rows = as_rows(tensor(table), "table", columns);
    require(tensor(table).size(0) > 0, "table must have rows");
    plan_.add_lookup(rows, tensor(table).size(0), columns, place(in.at(0), 1),
                     place(out.at(0), columns));
  }

  void adapter_product(Addresses in, Addresses out, Kept stacked) {
    const AdapterFactor factor = as_factor(tensor(stacked));
    const Place x = place(in.at(0), factor.columns), slot = place(in.at(1), 1);
    const Place product = place(out.at(0), factor.rows);
    plan_.add([=](PlanBatch& batch, const Frame& frame, int64_t) {
      const float number = *frame[slot];
      if (!(number < factor.slots)) return void(batch.has_bad_index = true);
      factor.multiply(number < 0 ? -1 : int64_t(number), frame[x], frame[product]);
    });
  }

  void top_k(Addresses in, Addresses out, int count, int k) {
    require(k <= count, "top_k cannot take ", k, " of ", count);
    plan_.add_top_k(count, k, place(in.at(0), count), place(out.at(0), k), place(out.at(1), k));
  }

  void cache_write(Addresses in, Addresses, Kept cache, int group, int key_size, int value_size) {
    const PagedCache pages = cache_of(cache, group, key_size, value_size);
    require(!pages.is_latent, "a plan cannot write a latent cache");
    plan_.add_cache_write(pages, group, place(in.at(0), pages.heads * key_size),
                          place(in.at(1), pages.heads * value_size));
  }

  void attention(Addresses in, Addresses out, Kept cache, int group, int heads, int key_size,
                 int value_size, double scale, int64_t window, double soft_cap,
                 OptionalKept alibi_slopes, OptionalKept sinks) {
    const Attention settings =
        attention_settings(cache_of(cache, group, key_size, value_size), heads, scale, window,
                           soft_cap, tensor(alibi_slopes), tensor(sinks));
    plan_.add_attention(settings, group, kept_place(in.at(0), heads * key_size),
                        kept_place(out.at(0), heads * value_size));
  }

  void gated_delta(Addresses in, Addresses out, int group, Kept histories, Kept memories,
                   Kept filters, Kept log_rates, Kept rate_biases, int64_t key_heads,
                   int64_t key_size, int64_t value_size) {
    const GatedDelta settings =
        delta_settings(tensor(histories), tensor(memories), tensor(filters), tensor(log_rates),
                       tensor(rate_biases), key_heads, key_size, value_size);
    note_cache(group, states_as_cache(tensor(memories)));
    const Place inputs = kept_place(in.at(0), settings.channels());
    const Place gates = kept_place(in.at(1), 2 * settings.value_heads);
    const Place results = kept_place(out.at(0), settings.value_heads * value_size);
    plan_.add([=](PlanBatch& batch) {
      GatedDelta layer = settings;
      layer.inputs = batch.kept(inputs);
      layer.gates = batch.kept(gates);
      layer.out = batch.kept(results);
      layer.sequences = batch.groups[group].sequences;
      run_gated_delta(layer);
    });
  }

  void moe(Addresses in, Addresses out, int64_t hidden, int64_t chosen, OptionalKept gate_data,
           OptionalKept gate_table, LayoutFields gate_layouts, Kept up_data, Kept up_table,
           LayoutFields up_layouts, Kept down_data, Kept down_table, LayoutFields down_layouts,
           std::string nonlinearity, bool quantize_activations, OptionalKept biases) {
    const ExpertLayer layer({tensor(gate_data), tensor(gate_table), gate_layouts},
                            {tensor(up_data), tensor(up_table), up_layouts},
                            {tensor(down_data), tensor(down_table), down_layouts}, nonlinearity,
                            quantize_activations, tensor(biases));
    const Place x = kept_place(in.at(0), hidden), sums = kept_place(out.at(0), hidden);
    const Place weights = kept_place(in.at(1), chosen), ids = kept_place(in.at(2), chosen);
    plan_.add([=](PlanBatch& batch) {
      layer.run(batch.kept(x), batch.kept(sums), batch.tokens, hidden, chosen,
                [&](int64_t token, int64_t i) {
                  const float id = load<float>(batch.kept(ids).at(token, i));
                  require(std::abs(id) <= kMaxSize, "topk_ids holds ", id);
                  return std::pair(int64_t(id), load<float>(batch.kept(weights).at(token, i)));
                });
    });
  }

  int end_segment() { return plan_.end_segment(); }

  // Each group has its slots, query starts, lengths and block table in `groups`, unless the segment
  // has no attention.
  void run(int64_t segment, const Tensor& arena, int64_t tokens,
           const std::vector<Tensor>& groups) {
    require(0 <= segment && segment < plan_.segments(), "the plan has no segment ", segment);
    const Rows rows = as_rows(arena, "arena", sizes_[int(Space::kKept)]);
    require(rows.dtype == DType::kF32 && 0 <= tokens && tokens <= arena.size(0),
            "the arena must be float32, with a row for each token");
    std::vector<CacheGroup> checked;
    for (const auto& [group, cache] : smallest_caches_[segment]) {
      const auto field = [&](size_t i) { return groups.at(group * kTensorsPerGroup + i); };
      checked.resize(group + 1);
      checked[group] = {as_slots(field(0), tokens, cache),
                        as_sequences(field(1), field(2), field(3), tokens, cache)};
    }
    PlanBatch batch{rows, tokens, checked};
    plan_.run(segment, batch);
    require(!batch.has_bad_index,
            "a token id, a position or an adapter is outside the model's table of them");
  }

 private:
  const Tensor& tensor(Kept number) const { return tensors_.at(number); }
  OptionalTensor tensor(OptionalKept number) const {
    return number ? OptionalTensor(tensor(*number)) : std::nullopt;
  }

  Place place(int64_t address, int64_t count) const {
    const int64_t space = address % 4, offset = address / 4;
    require(address >= 0 && space < 3 && count > 0 && count <= sizes_[space] - kRowSlack - offset,
            "address ", address, " has no room for ", count, " values");
    return {Space(space), int32_t(offset)};
  }

  Place kept_place(int64_t address, int64_t count) const {
    const Place found = place(address, count);
    require(found.space == Space::kKept, "address ", address, " must be in the arena");
    return found;
  }

  PagedCache cache_of(Kept cache, int group, int key_size, int value_size) {
    return note_cache(group, as_cache(tensor(cache), key_size, value_size));
  }

  PagedCache note_cache(int group, const PagedCache& pages) {
    require(0 <= group && group < kMaxCount, "there is no group ", group);
    PagedCache& smallest =
        smallest_caches_[plan_.segments()].try_emplace(group, pages).first->second;
    require(smallest.block_size == pages.block_size,
            "the layers of a group must share a block size");
    smallest.blocks = std::min(smallest.blocks, pages.blocks);
    return pages;
  }

  static inline std::mutex handles_mutex_;
  static inline std::vector<std::weak_ptr<PlanBuilder>> handles_;
  int64_t sizes_[3];
  Plan plan_;
  std::vector<Tensor> tensors_;
  std::map<int, std::map<int, PagedCache>> smallest_caches_;  // By segment, then by group.
};

int64_t keep_op(int64_t plan, Tensor tensor) { return PlanBuilder::at(plan)->keep(tensor); }

void run_op(int64_t plan, int64_t segment, Tensor arena, int64_t tokens,
            std::vector<Tensor> groups) {
  PlanBuilder::at(plan)->run(segment, arena, tokens, groups);
}

}  // namespace

void define_plan_builder(pybind11::module_& module) {
  pybind11::class_<PlanBuilder, std::shared_ptr<PlanBuilder>>(module, "Plan")
      .def(pybind11::init<std::vector<float>, int64_t, int64_t>())
      .def("new_handle", &PlanBuilder::new_handle)
      .def("rows", &PlanBuilder::rows)
      .def("linear", &PlanBuilder::linear)
      .def("embedding", &PlanBuilder::embedding)
      .def("lookup", &PlanBuilder::lookup)
      .def("adapter_product", &PlanBuilder::adapter_product)
      .def("top_k", &PlanBuilder::top_k)
      .def("cache_write", &PlanBuilder::cache_write)
      .def("attention", &PlanBuilder::attention)
      .def("gated_delta", &PlanBuilder::gated_delta)
      .def("moe", &PlanBuilder::moe)
      .def("end_segment", &PlanBuilder::end_segment);
}

STABLE_TORCH_LIBRARY(lowbit_plan, m) {
  m.def("keep(int plan, Tensor tensor) -> int");
  m.def("run(int plan, int segment, Tensor(a!) arena, int tokens, Tensor[] groups) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit_plan, CPU, m) {
  m.impl("keep", TORCH_BOX(&keep_op));
  m.impl("run", TORCH_BOX(&run_op));
}

}  // namespace lowbit
