// The Python module. Importing it registers torch.ops.lowbit; what it exposes carries no tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/packed.h"
#include "bindings/plan_builder.h"
#include "bindings/runner/registry.h"
#include "cpu/kernel_table.h"
#include "cpu/matrix_unit.h"
#include "cpu/pack.h"
#include "cpu/thread_pool.h"

template <class Enum>
static pybind11::dict numbered(std::initializer_list<std::pair<const char*, Enum>> members) {
  pybind11::dict numbers;
  for (const auto& [name, member] : members) numbers[name] = int(member);
  return numbers;
}

PYBIND11_MODULE(_cpu, m) {
  using namespace lowbit;
  // What a layout calls each of torch's dtypes.
  // clang-format off
  m.attr("CODES") = numbered<Code>({
      {"uint8", Code::kInteger}, {"uint8 table", Code::kTable},
      {"float32 table", Code::kFloatTable}, {"float8_e4m3fn", Code::kE4M3}, {"float8_e5m2", Code::kE5M2},
      {"float16", Code::kF16}, {"bfloat16", Code::kBF16}, {"float32", Code::kF32}});
  m.attr("SCALE_TYPES") = numbered<ScaleType>({
      {"float8_e4m3fn", ScaleType::kE4M3}, {"float8_e8m0fnu", ScaleType::kE8M0},
      {"float16", ScaleType::kF16}, {"bfloat16", ScaleType::kBF16}, {"float32", ScaleType::kF32},
      {"int8", ScaleType::kI8}, {"uint8", ScaleType::kLowNibble},
      {"odd nibble", ScaleType::kOddNibble},
      {"high nibble", ScaleType::kHighNibble}, {"none", ScaleType::kNone}});
  // clang-format on
  m.attr("PANEL_ROWS") = kPanelRows;
  m.attr("CHUNK_COLUMNS") = kChunkColumns;
  m.attr("SLAB_COLUMNS") = kSlabColumns;
  m.def("supported_isas", supported_isas);
  m.def("active_isa", active_isa);
  m.def("select_isa", select_isa);
  m.def("matrix_unit_name", matrix_unit_name);
  m.def("use_matrix_unit_where_it_wins", use_matrix_unit_where_it_wins);
  m.def("matrix_unit_groups", matrix_unit_groups);
  m.def("reads_one_stream", reads_one_stream);
  m.def("set_reads_one_stream", set_reads_one_stream);
  m.def("thread_count", thread_count);
  m.def("set_thread_count", [](int count) {
    require(1 <= count && count <= kMaxCount, "threads must number 1 to ", kMaxCount, ", not ",
            count);
    set_thread_count(count);
  });
  m.def("add_codebook", Codebooks::add);
  m.def("packed_bytes", [](const LayoutFields& fields) { return as_layout(fields).bytes(); });
  m.def("header_bytes",
        [](const LayoutFields& fields) { return as_layout(fields).header_bytes(); });
  m.def("touch_pages", [](const pybind11::buffer& memory) {
    const pybind11::buffer_info bytes = memory.request(true);
    require(bytes.ndim == 1 && bytes.strides[0] == 1, "memory must be a run of bytes");
    touch_pages(static_cast<uint8_t*>(bytes.ptr), bytes.size);
  });
  m.def("runner_op_names", runner_op_names);
  m.def("define_runner_op", define_runner_op);
  define_plan_builder(m);
}
