# run_kernel for the instruction set ISA, which this processor need not have.
cmake_minimum_required(VERSION 3.24)
project(run_kernel LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
include_directories(${CSRC})
# Unoptimized, since the unrolled tiles take minutes to optimize and the tensors are small.
add_compile_options(-O0 -ffp-contract=off -Wno-psabi)

add_executable(run_kernel run_kernel.cpp ${CSRC}/cpu/attention.cpp ${CSRC}/cpu/dequantize.cpp
  ${CSRC}/cpu/linear.cpp ${CSRC}/cpu/thread_pool.cpp)

function(add_instruction_set name)
  add_library(${name} OBJECT ${CSRC}/cpu/simd/kernels.cpp)
  target_compile_definitions(${name} PRIVATE
    LOWBIT_ISA=${name} LOWBIT_ISA_HEADER="cpu/isa/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(run_kernel PRIVATE ${name})
endfunction()

if(ISA STREQUAL "neon_dot")
  # qemu runs the real instructions, and the library's own choice between them.
  target_sources(run_kernel PRIVATE ${CSRC}/cpu/kernel_table.cpp)
  target_link_options(run_kernel PRIVATE -static)
  add_instruction_set(generic)
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
else()
  # qemu has neither kind of VNNI, so SIMDe stands in for all that is newer than AVX2.
  target_compile_definitions(run_kernel PRIVATE ONLY_ISA=${ISA})
  add_instruction_set(${ISA} -mavx2 -mfma -mf16c -include ${CMAKE_CURRENT_SOURCE_DIR}/simde.h)
endif()
