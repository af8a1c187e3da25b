// What the declarations of instructions work with.
#pragma once

#include <pybind11/stl.h>

#include <map>
#include <set>

#include "bindings/experts.h"
#include "cpu/plan.h"

namespace lowbit {

struct Arguments;

// Whether an instruction takes a step's tokens one at a time, or needs them all to be ready.
enum class Pace { kByToken, kReadsByToken, kWholeBatch };

// All that is known of one kind of instruction. Python reads the same row.
struct Kind {
  std::vector<std::string> reads = {}, writes = {};  // The arguments that are addresses.
  Pace pace = Pace::kWholeBatch;
  bool needs_every_token = false;  // Others depend on a token, even if nobody wants its result.
  void (*add_to)(Plan&, const Arguments&) = nullptr;

  bool reads_by_token() const { return pace != Pace::kWholeBatch; }
  bool writes_by_token() const { return pace == Pace::kByToken; }
};

inline std::map<std::string, Kind> kinds;

struct Declaration {
  Declaration(const char* name, decltype(Kind::add_to) add_to, Kind traits) {
    traits.add_to = add_to;
    kinds[name] = traits;
  }
};

struct PlanBuilder {
  int64_t sizes[3];  // Of each Space, in floats.
  Plan plan;
  int64_t probed_floats = 0;  // For each token.
  std::vector<Tensor> tensors = {};
  std::map<int, std::map<int, PagedCache>> smallest_caches = {};  // By segment, then by group.
  std::map<int, std::set<int>> groups_without_cache = {};         // By segment.
};

// An instruction's arguments, by name. Each is checked as it is taken.
struct Arguments {
  PlanBuilder& builder;
  const Kind& kind;
  const pybind11::kwargs& values;

  template <class T = int64_t>
  T get(const std::string& name) const {
    require(values.contains(name), "an instruction lacks its argument ", name);
    return values[name.c_str()].cast<T>();
  }
  // A tensor is given as the number that torch.ops.lowbit_plan.keep returned for it.
  Tensor tensor(const std::string& name) const { return builder.tensors.at(get(name)); }
  OptionalTensor optional_tensor(const std::string& name) const {
    return get<pybind11::object>(name).is_none() ? OptionalTensor() : tensor(name);
  }
  Stack stack(const std::string& name) const {
    return {optional_tensor(name + "_data"), optional_tensor(name + "_table"),
            get<LayoutFields>(name + "_layouts")};
  }
  // Room for `count` floats. An argument that is read or written is a list of (Space, offset).
  Place place(const std::string& name, int64_t count, size_t index = 0) const;
  std::optional<Place> optional_place(const std::string& name, int64_t count) const {
    return get<pybind11::list>(name).empty() ? std::optional<Place>() : place(name, count);
  }
  // The argument "group". Its block table will be checked against `cache` at every run.
  int group_of(const PagedCache& cache) const;
  int group_without_cache() const;
};

void define_plan_builder(pybind11::module_& module);

}  // namespace lowbit
