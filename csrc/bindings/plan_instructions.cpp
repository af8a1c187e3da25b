// The instructions of a plan: a function that adds its work, and then its row of traits. A new
// one needs those two, here or in plan_attention.cpp, and a rule in step_plan/lowering.py that
// emits it.
#include "bindings/adapters.h"
#include "bindings/experts.h"
#include "bindings/plan_builder.h"
#include "cpu/dequantize.h"
#include "cpu/linear.h"

namespace lowbit {
namespace {

using enum Pace;

// Bits 0 and 1 of a run's `repeats` say whether its left and its right operand are single values.
void add_rows(Plan& plan, const Arguments& given) {
  const RowOp op{given.get<uint8_t>("op")};
  require(op <= RowOp::kLargest, "unknown row operation");
  const auto counts = given.get<std::vector<int>>("counts");
  const auto repeats = given.get<std::vector<int>>("repeats");
  std::vector<Run> runs;
  int64_t results = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    require(counts[i] > 0 && (op < RowOp::kSum || repeats.at(i) == 0),
            "a run must have values, and a reduction cannot repeat one");
    const auto operand = [&](const char* name, bool single) {
      return Operand{given.place(name, single ? 1 : counts[i], i), single};
    };
    runs.push_back(
        {counts[i], operand("left", repeats.at(i) & 1), operand("right", repeats[i] & 2)});
    results += op >= RowOp::kSum ? 1 : counts[i];
  }
  const RowInstruction row{op, given.place("out", results), runs};
  plan.add([=](PlanBatch&, const Frame& frame, int64_t) { kernels().run_row(row, frame); });
}
const Declaration kRows("rows", add_rows,
                        {.reads = {"left", "right"}, .writes = {"out"}, .pace = kByToken});

void add_linear(Plan& plan, const Arguments& given) {
  const PackedWeight weight = as_weight(given.tensor("packed"), given.get<LayoutFields>("layout"));
  const Layout& layout = weight.layout;
  const Rows bias = as_bias(given.optional_tensor("bias"), layout);
  const bool int8 = given.get<bool>("quantize_activations") && layout.is_integer();
  const Place x = given.place("x", layout.inputs), out = given.place("out", layout.rows);
  plan.reserve_activations(Activations::bytes(layout, 1, int8));
  plan.add([=](PlanBatch& batch, const Frame& frame, int64_t token) {
    kernels().prepare(weight, frame[x], DType::kF32, {batch.activations, batch.tokens, int8},
                      token);
  });
  plan.add([=](PlanBatch& batch) {
    multiply(weight, {batch.activations, batch.tokens, int8}, bias, batch.kept(out));
  });
}
const Declaration kLinear("linear", add_linear,
                          {.reads = {"x"}, .writes = {"out"}, .pace = kReadsByToken});

void add_embedding(Plan& plan, const Arguments& given) {
  const PackedWeight weight = as_weight(given.tensor("packed"), given.get<LayoutFields>("layout"));
  const Place id = given.place("ids", 1), out = given.place("out", weight.layout.inputs);
  plan.add([=](PlanBatch& batch, const Frame& frame, int64_t) {
    const int64_t row = batch.as_index(*frame[id], weight.layout.rows);
    embedding(weight, &row, 1, {frame[out]});
  });
}
const Declaration kEmbedding("embedding", add_embedding,
                             {.reads = {"ids"}, .writes = {"out"}, .pace = kByToken});

void add_lookup(Plan& plan, const Arguments& given) {
  const int64_t columns = given.get("columns");
  const Rows table = as_rows(given.tensor("table"), "table", columns);
  const int64_t rows = given.tensor("table").size(0);
  require(rows > 0, "table must have rows");
  const Place index = given.place("index", 1), out = given.place("out", columns);
  plan.add([=](PlanBatch& batch, const Frame& frame, int64_t) {
    const void* row = table.at(batch.as_index(*frame[index], rows));
    kernels().to_float(row, table.dtype, columns, frame[out]);
  });
}
const Declaration kLookup("lookup", add_lookup,
                          {.reads = {"index"}, .writes = {"out"}, .pace = kByToken});

void add_adapter_product(Plan& plan, const Arguments& given) {
  const AdapterFactor factor = as_factor(given.tensor("stacked"));
  const Place x = given.place("x", factor.columns), slot = given.place("slots", 1);
  const Place out = given.place("out", factor.rows);
  plan.add([=](PlanBatch& batch, const Frame& frame, int64_t) {
    const float number = *frame[slot];
    if (!(number < factor.slots)) return void(batch.has_bad_index = true);
    factor.multiply(number < 0 ? -1 : int64_t(number), frame[x], frame[out]);
  });
}
const Declaration kAdapterProduct("adapter_product", add_adapter_product,
                                  {.reads = {"x", "slots"}, .writes = {"out"}, .pace = kByToken});

// Largest first, and among equals the first.
void add_top_k(Plan& plan, const Arguments& given) {
  const int count = given.get<int>("count"), k = given.get<int>("k");
  require(k <= count, "top_k cannot take ", k, " of ", count);
  const Place x = given.place("x", count);
  const Place values = given.place("values", k), indices = given.place("indices", k);
  plan.add([=](PlanBatch&, const Frame& frame, int64_t) {
    const float* from = frame[x];
    float *best = frame[values], *where = frame[indices];
    for (int i = 0; i < count; ++i) {
      int rank = std::min(i, k);
      for (; rank > 0 && (from[i] > best[rank - 1] || from[i] != from[i]); --rank) {
        if (rank < k) best[rank] = best[rank - 1], where[rank] = where[rank - 1];
      }
      if (rank < k) best[rank] = from[i], where[rank] = i;
    }
  });
}
const Declaration kTopK("top_k", add_top_k,
                        {.reads = {"x"}, .writes = {"values", "indices"}, .pace = kByToken});

void add_moe(Plan& plan, const Arguments& given) {
  ExpertLayer layer(given.stack("gate"), given.stack("up"), given.stack("down"),
                    given.get<std::string>("nonlinearity"), given.get<bool>("quantize_activations"),
                    given.optional_tensor("biases"));
  if (given.values.contains("shared_weight")) {
    const auto matrix = [&](const std::string& name) {
      return as_weight(given.tensor(name), given.get<LayoutFields>(name + "_layout"));
    };
    layer.share({matrix("shared_gate"), matrix("shared_up"), matrix("shared_down"),
                 given.get<float>("shared_weight")});
  }
  const int64_t hidden = given.get("hidden"), chosen = given.get("chosen");
  const Place x = given.place("x", hidden), out = given.place("out", hidden);
  const Place weights = given.place("topk_weights", chosen), ids = given.place("topk_ids", chosen);
  plan.add([=](PlanBatch& batch) {
    layer.run(batch.kept(x), batch.kept(out), batch.tokens, hidden, chosen,
              [&](int64_t token, int64_t i) {
                const float id = load<float>(batch.kept(ids).at(token, i));
                require(std::abs(id) <= kMaxSize, "topk_ids holds ", id);
                return std::pair(int64_t(id), load<float>(batch.kept(weights).at(token, i)));
              });
  });
}
const Declaration kMoe("moe", add_moe,
                       {.reads = {"x", "topk_weights", "topk_ids"}, .writes = {"out"}});

// Shows a value to the check of the plan, after those of the probes before it.
void add_probe(Plan& plan, const Arguments& given) {
  const int64_t count = given.get("count"), offset = given.builder.probed_floats;
  const Place x = given.place("x", count);
  given.builder.probed_floats += count;
  plan.add([=](PlanBatch& batch, const Frame& frame, int64_t token) {
    if (batch.probes.data) std::memcpy(batch.probes.at(token, offset), frame[x], count * 4);
  });
}
const Declaration kProbe("probe", add_probe, {.reads = {"x"}, .pace = kByToken});

// PyTorch makes a call between this segment and the next.
void add_host(Plan& plan, const Arguments&) { plan.end_segment(); }
const Declaration kHost("host", add_host,
                        {.reads = {"arguments"}, .writes = {"out"}, .needs_every_token = true});

}  // namespace
}  // namespace lowbit
