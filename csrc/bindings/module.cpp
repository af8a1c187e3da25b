// The Python module. Importing it registers torch.ops.lowbit; what it exposes carries no tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/packed.h"
#include "bindings/plan_builder.h"
#include "bindings/runner/registry.h"
#include "cpu/kernel_table.h"
#include "cpu/thread_pool.h"

PYBIND11_MODULE(_cpu, m) {
  using namespace lowbit;
  m.def("supported_isas", supported_isas);
  m.def("active_isa", active_isa);
  m.def("select_isa", select_isa);
  m.def("reads_one_stream", reads_one_stream);
  m.def("set_reads_one_stream", set_reads_one_stream);
  m.def("thread_count", thread_count);
  m.def("set_thread_count", [](int count) {
    require(1 <= count && count <= kMaxCount, "threads must number 1 to ", kMaxCount, ", not ",
            count);
    set_thread_count(count);
  });
  m.def("packed_bytes", [](const LayoutFields& fields) { return as_layout(fields).bytes(); });
  m.def("header_bytes",
        [](const LayoutFields& fields) { return as_layout(fields).header_bytes(); });
  m.def("runner_op_names", runner_op_names);
  m.def("define_runner_op", define_runner_op);
  define_plan_builder(m);
}
