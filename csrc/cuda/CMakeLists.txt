# A library of its own: it cannot load beside a CPU-only torch, and it needs no Python.
cmake_minimum_required(VERSION 3.24)
project(lowbit_cuda LANGUAGES CXX CUDA)

set(TORCH_DIR "" CACHE PATH "The folder of the installed torch package")
set(CUTLASS_DIR "" CACHE PATH "The folder that holds CUTLASS's include folder")

foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The library is loaded after torch, whose libraries are then already in the process.
set(CMAKE_SKIP_RPATH ON)

include_directories(..)
add_compile_options("$<IF:$<COMPILE_LANGUAGE:CUDA>,--expt-relaxed-constexpr,-Wall;-Wextra>")

add_library(_cuda MODULE ../bindings/cuda/fp8_ops.cpp ../bindings/cuda/int4_ops.cpp)
set_target_properties(_cuda PROPERTIES PREFIX "" CUDA_RUNTIME_LIBRARY Static)
target_include_directories(_cuda SYSTEM PRIVATE ${TORCH_DIR}/include)
target_compile_definitions(_cuda PRIVATE USE_CUDA TORCH_TARGET_VERSION=0x020a000000000000)  # 2.10
target_link_directories(_cuda PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(_cuda PRIVATE torch_cpu torch_cuda)

function(add_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_link_libraries(_cuda PRIVATE ${name})
endfunction()

foreach(out F16 BF16)
  foreach(swapped false true)
    set(name gemm_${out}_${swapped})
    add_kernels(${name} 90a-real fp8/gemm.cu)
    target_include_directories(${name} SYSTEM PRIVATE ${CUTLASS_DIR}/include)
    target_compile_definitions(${name} PRIVATE LOWBIT_OUT=k${out} LOWBIT_SWAPPED=${swapped})
  endforeach()
endforeach()
add_kernels(quantize 90a-real fp8/quantize.cu)
# Later GPUs compile the PTX of sm_89.
add_kernels(int4 "80-real;89;90a-real" dequantize.cu repack.cu w4a16.cu)

install(TARGETS _cuda LIBRARY DESTINATION .)
