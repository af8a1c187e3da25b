#pragma once

#include <pybind11/pybind11.h>

namespace lowbit {

void define_plan_builder(pybind11::module_& module);

}  // namespace lowbit
