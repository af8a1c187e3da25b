# The CUDA library's own sources, built by the host compiler with this folder's twins ahead of them.
cmake_minimum_required(VERSION 3.24)
set(PACKAGES "" CACHE PATH "The site-packages folder with torch, CUTLASS and CUDA's headers")
set(CMAKE_CUDA_COMPILER ${PACKAGES}/nvidia/cu13/bin/nvcc)
set(CMAKE_CUDA_FLAGS "-L${PACKAGES}/nvidia/cu13/lib --expt-relaxed-constexpr")
set(CMAKE_CUDA_ARCHITECTURES 90a-virtual)
project(lowbit_emulator LANGUAGES CXX CUDA)

set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)

set(KERNELS dequantize.cu repack.cu w4a16.cu fp8/quantize.cu)
list(TRANSFORM KERNELS PREPEND ${CSRC}/cuda/)
set_source_files_properties(${KERNELS} PROPERTIES LANGUAGE CXX)
# Optimizing the bindings would take longer than they run.
set_source_files_properties(gemm.cu threads.cpp ${KERNELS} PROPERTIES COMPILE_OPTIONS -O1)

include_directories(. ${CSRC})
include_directories(SYSTEM ${PACKAGES}/torch/include)
add_compile_definitions(TORCH_TARGET_VERSION=0x020a000000000000)
link_directories(${PACKAGES}/torch/lib)

# Host code, but CUTLASS's headers need nvcc.
add_library(gemm OBJECT gemm.cu)
target_include_directories(gemm SYSTEM PRIVATE ${PACKAGES}/cutlass_library/source/include)

function(add_emulator name)
  add_library(${name} MODULE threads.cpp ${KERNELS}
    ${CSRC}/bindings/cuda/fp8_ops.cpp ${CSRC}/bindings/cuda/int4_ops.cpp)
  target_compile_options(${name} PRIVATE -g1 -Wall -Wextra ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE gemm torch_cpu)
endfunction()

add_emulator(sanitized -fsanitize=address,undefined -fno-sanitize-recover=all)
add_emulator(plain)  # For the engine, which is too slow under sanitizers.
