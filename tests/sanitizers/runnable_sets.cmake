# The checks take most of a build's time, so an instruction set that cannot run here gets none.
function(leave_other_sets_unchecked)
  get_directory_property(sets BUILDSYSTEM_TARGETS)
  list(REMOVE_ITEM sets _cpu ${RUNNABLE_SETS})
  foreach(name ${sets})
    target_compile_options(${name} PRIVATE -fno-sanitize=all)
  endforeach()
endfunction()

cmake_language(DEFER CALL leave_other_sets_unchecked)
