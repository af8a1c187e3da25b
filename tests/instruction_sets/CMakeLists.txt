# run_kernel for the instruction set ISA, which this processor need not have.
cmake_minimum_required(VERSION 3.24)
project(run_kernel LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
include_directories(${CSRC})
# Unoptimized, since the unrolled tiles take minutes to optimize and the tensors are small.
add_compile_options(-O0 -ffp-contract=off -Wno-psabi)

add_executable(run_kernel run_kernel.cpp tile_model.cpp)
set_source_files_properties(tile_model.cpp PROPERTIES COMPILE_OPTIONS -O2)
foreach(name attention dequantize indexer latent linear matrix_unit moe recurrence thread_pool)
  target_sources(run_kernel PRIVATE ${CSRC}/cpu/${name}.cpp)
endforeach()
include(${CSRC}/cpu/simd/sets.cmake)

if(ISA STREQUAL "neon_dot")
  # qemu runs the real instructions, and the library's own choice between them.
  target_sources(run_kernel PRIVATE ${CSRC}/cpu/kernel_table.cpp)
  target_link_options(run_kernel PRIVATE -static)
  add_instruction_set(run_kernel generic)
  add_instruction_set(run_kernel neon_dot -march=armv8.2-a+dotprod)
elseif(ISA STREQUAL "generic")
  target_compile_definitions(run_kernel PRIVATE ONLY_ISA=generic)
  add_instruction_set(run_kernel generic)
else()
  # qemu has neither kind of VNNI, so SIMDe stands in for all that is newer than AVX2.
  target_compile_definitions(run_kernel PRIVATE ONLY_ISA=${ISA})
  add_instruction_set(run_kernel ${ISA}
    -mavx2 -mfma -mf16c -include ${CMAKE_CURRENT_SOURCE_DIR}/simde.h)
endif()
