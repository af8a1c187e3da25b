cmake_minimum_required(VERSION 3.24)
project(lowbit LANGUAGES CXX)

set(TORCH_DIR "" CACHE PATH "The folder of the installed torch package")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The module is loaded after torch, whose libraries are then already in the process.
set(CMAKE_SKIP_RPATH ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 REQUIRED CONFIG)
find_package(Threads REQUIRED)

include_directories(csrc)
# Without contraction, every tile shape rounds alike.
add_compile_options(-Wall -Wextra -ffp-contract=off)

pybind11_add_module(_cpu NO_EXTRAS
  csrc/bindings/adapter_ops.cpp
  csrc/bindings/attention_ops.cpp
  csrc/bindings/expert_ops.cpp
  csrc/bindings/latent_ops.cpp
  csrc/bindings/logit_ops.cpp
  csrc/bindings/module.cpp
  csrc/bindings/plan_attention.cpp
  csrc/bindings/plan_builder.cpp
  csrc/bindings/plan_instructions.cpp
  csrc/bindings/recurrence_ops.cpp
  csrc/bindings/rounding_ops.cpp
  csrc/bindings/runner/batch_ops.cpp
  csrc/bindings/runner/registry.cpp
  csrc/bindings/runner/sampling_ops.cpp
  csrc/bindings/weight_ops.cpp
  csrc/cpu/attention.cpp
  csrc/cpu/dequantize.cpp
  csrc/cpu/encoder_attention.cpp
  csrc/cpu/indexer.cpp
  csrc/cpu/int4_search.cpp
  csrc/cpu/kernel_table.cpp
  csrc/cpu/latent.cpp
  csrc/cpu/linear.cpp
  csrc/cpu/matrix_unit.cpp
  csrc/cpu/moe.cpp
  csrc/cpu/nibbles.cpp
  csrc/cpu/pack.cpp
  csrc/cpu/recurrence.cpp
  csrc/cpu/sampling.cpp
  csrc/cpu/thread_pool.cpp)
target_include_directories(_cpu SYSTEM PRIVATE ${TORCH_DIR}/include)
target_compile_definitions(_cpu PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)  # 2.10
target_link_directories(_cpu PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(_cpu PRIVATE torch_cpu Threads::Threads)

include(csrc/cpu/simd/sets.cmake)
add_instruction_set(_cpu generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(_cpu avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(_cpu avx_vnni -mavx2 -mavxvnni -mfma -mf16c FLOATS_FROM avx2)
  add_instruction_set(_cpu avx512_vnni
    -mavx512f -mavx512bw -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # GCC's first scheduling pass hoists so many loads that the tiles spill.
  add_instruction_set(_cpu neon_dot -march=armv8.2-a+dotprod
    "$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>")
endif()

install(TARGETS _cpu LIBRARY DESTINATION .)
