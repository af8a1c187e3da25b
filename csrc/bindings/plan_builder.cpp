// The Python class Plan with its enumerations, and torch.ops.lowbit_plan: keep and run.
#include "bindings/plan_builder.h"

#include <mutex>

#include "bindings/attention.h"

namespace lowbit {

Place Arguments::place(const std::string& name, int64_t count, size_t index) const {
  const bool is_read = std::ranges::count(kind.reads, name);
  require(is_read || std::ranges::count(kind.writes, name), name, " is neither read nor written");
  const auto [space, offset] = get<pybind11::list>(name)[index].cast<std::pair<uint8_t, int>>();
  require(space < std::size(builder.sizes) && offset >= 0 && count > 0 &&
              count <= builder.sizes[space] - kRowSlack - offset,
          name, " has no room for ", count, " values");
  require(
      (is_read ? kind.reads_by_token() : kind.writes_by_token()) || Space(space) == Space::kKept,
      name, " must be in the arena");
  return {Space(space), offset};
}

int Arguments::group_of(const PagedCache& cache) const {
  const int group = get<int>("group");
  require(0 <= group && group < kMaxCount, "there is no group ", group);
  PagedCache& smallest =
      builder.smallest_caches[builder.plan.segments()].try_emplace(group, cache).first->second;
  require(smallest.block_size == cache.block_size, "the layers of a group must share a block size");
  smallest.blocks = std::min(smallest.blocks, cache.blocks);
  return group;
}

int Arguments::group_without_cache() const {
  const int group = get<int>("group");
  require(0 <= group && group < kMaxCount, "there is no group ", group);
  builder.groups_without_cache[builder.plan.segments()].insert(group);
  return group;
}

namespace {

using SharedBuilder = std::shared_ptr<PlanBuilder>;

SharedBuilder new_builder(std::vector<float> constants, int64_t kept, int64_t temporary) {
  const auto builder = std::make_shared<PlanBuilder>(
      PlanBuilder{{std::ssize(constants), kept, temporary}, {std::move(constants), temporary}});
  for (const int64_t size : builder->sizes) {
    require(0 <= size && size <= kMaxSize, "a plan is too large");
  }
  return builder;
}

void add(PlanBuilder& builder, const Kind& kind, const pybind11::kwargs& arguments) {
  kind.add_to(builder.plan, {builder, kind, arguments});
}

// Operators name a plan by a number, and keep it alive while they run.
std::mutex handles_mutex;
std::vector<std::weak_ptr<PlanBuilder>> handles;

int64_t new_handle(const SharedBuilder& builder) {
  std::lock_guard lock(handles_mutex);
  handles.push_back(builder);
  return handles.size() - 1;
}

SharedBuilder builder_of(int64_t handle) {
  std::lock_guard lock(handles_mutex);
  const auto builder = size_t(handle) < handles.size() ? handles[handle].lock() : nullptr;
  require(builder != nullptr, "no plan has the handle ", handle);
  return builder;
}

// The plan holds the tensor for as long as it lives.
int64_t keep_op(int64_t plan, Tensor tensor) {
  const SharedBuilder builder = builder_of(plan);
  builder->tensors.push_back(tensor);
  return builder->tensors.size() - 1;
}

// `groups` has the fields of each of Python's CacheGroups in turn.
void run_op(int64_t plan, int64_t segment, Tensor arena, int64_t tokens, std::vector<Tensor> groups,
            OptionalTensor probes) {
  enum Field { kSlots, kStarts, kLengths, kBlockTable, kLastVisible, kFields };
  const SharedBuilder builder = builder_of(plan);
  require(0 <= segment && segment < builder->plan.segments(), "the plan has no segment ", segment);
  const Rows rows = as_rows(arena, "arena", builder->sizes[int(Space::kKept)]);
  require(rows.dtype == DType::kF32 && 0 <= tokens && tokens <= arena.size(0),
          "the arena must be float32, with a row for each token");
  std::vector<CacheGroup> checked(groups.size() / kFields);
  for (const auto& [group, cache] : builder->smallest_caches[segment]) {
    require(size_t(group) < checked.size(), "group ", group, " is not given");
    const Tensor* given = &groups[group * kFields];
    CacheGroup& own = checked[group];
    own.slots = as_slots(given[kSlots], tokens, cache);
    own.sequences =
        as_sequences(given[kStarts], given[kLengths], given[kBlockTable], tokens, cache);
    if (given[kLastVisible].numel() > 0) {
      own.last_visible = as_last_visible(given[kLastVisible], own.sequences, tokens);
    }
  }
  for (const int group : builder->groups_without_cache[segment]) {
    require(size_t(group) < checked.size(), "group ", group, " is not given");
    checked[group].starts = as_starts(groups[group * kFields + kStarts], tokens);
  }
  PlanBatch batch{rows, tokens, checked};
  const int64_t probed = builder->probed_floats;
  batch.probes = {as_array<float>(probes, "probes", ScalarType::Float, tokens * probed),
                  DType::kF32, probed};
  builder->plan.run(segment, batch);
  require(!batch.has_bad_index,
          "a token id, a position or an adapter is outside the model's table of them");
}

template <class Enum>
void define_enum(pybind11::module_& module, const char* name,
                 const std::vector<std::pair<const char*, Enum>>& members) {
  pybind11::dict numbers;
  for (const auto& [member, value] : members) numbers[member] = int(value);
  module.attr(name) = pybind11::module_::import("enum").attr("IntEnum")(name, numbers);
}

}  // namespace

void define_plan_builder(pybind11::module_& module) {
  using enum Space;
  using enum RowOp;
  // clang-format off
  define_enum<Space>(module, "Space", {
      {"CONSTANTS", kConstants}, {"KEPT", kKept}, {"TEMPORARY", kTemporary}});
  define_enum<RowOp>(module, "RowOp", {
      {"COPY", kCopy}, {"ADD", kAdd}, {"SUBTRACT", kSubtract}, {"MULTIPLY", kMultiply},
      {"DIVIDE", kDivide}, {"MAXIMUM", kMaximum}, {"MINIMUM", kMinimum}, {"LESS", kLess},
      {"AT_MOST", kAtMost}, {"KEEP", kKeep}, {"TANH", kTanh}, {"SIGMOID", kSigmoid},
      {"SILU", kSilu}, {"GELU", kGelu}, {"GELU_TANH", kGeluTanh}, {"RSQRT", kRsqrt},
      {"SQRT", kSqrt}, {"EXP", kExp}, {"LOG", kLog}, {"COS", kCos}, {"SIN", kSin},
      {"SUM", kSum}, {"LARGEST", kLargest}});
  // clang-format on
  module.attr("ROW_SLACK") = kRowSlack;
  pybind11::class_<Kind>(module, "Kind")
      .def_readonly("reads", &Kind::reads)
      .def_readonly("writes", &Kind::writes)
      .def_property_readonly("reads_by_token", &Kind::reads_by_token)
      .def_property_readonly("writes_by_token", &Kind::writes_by_token)
      .def_readonly("needs_every_token", &Kind::needs_every_token);
  module.attr("KINDS") = kinds;
  pybind11::class_<PlanBuilder, SharedBuilder>(module, "Plan")
      .def(pybind11::init(&new_builder))
      .def("new_handle", new_handle)
      .def("add", add)
      .def("end_segment", [](PlanBuilder& builder) { builder.plan.end_segment(); });
}

STABLE_TORCH_LIBRARY(lowbit_plan, m) {
  m.def("keep(int plan, Tensor tensor) -> int");
  m.def(
      "run(int plan, int segment, Tensor(a!) arena, int tokens, Tensor[] groups, Tensor(b!)? "
      "probes=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lowbit_plan, CPU, m) {
  m.impl("keep", TORCH_BOX(&keep_op));
  m.impl("run", TORCH_BOX(&run_op));
}

}  // namespace lowbit
