# Adds the vector code to TARGET, compiled for the instruction set NAME with any further options.
# A set that adds only an integer dot product to another names that one as FLOATS_FROM.
# Add the slowest set first: of several copies of an inline function, the linker keeps the first.
function(add_instruction_set target name)
  cmake_parse_arguments(PARSE_ARGV 2 GIVEN "" FLOATS_FROM "")
  set(sources few_tokens.cpp int8_product.cpp kernels.cpp)
  if(NOT GIVEN_FLOATS_FROM)
    set(GIVEN_FLOATS_FROM ${name})
    list(APPEND sources attention_tile.cpp float_product.cpp transposed_product.cpp)
  endif()
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE LOWBIT_ISA=${name}
    LOWBIT_FLOAT_ISA=${GIVEN_FLOATS_FROM} LOWBIT_ISA_HEADER="cpu/isa/${name}.h")
  # GCC's own intrinsics start from undefined vectors on purpose.
  target_compile_options(${name} PRIVATE ${GIVEN_UNPARSED_ARGUMENTS}
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  target_link_libraries(${target} PRIVATE $<TARGET_OBJECTS:${name}>)
  add_dependencies(${target} ${name})
endfunction()
