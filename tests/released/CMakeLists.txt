# Programs as users wrote them against a release, in a folder named for its commit. They are never
# edited: if one stops building or running, the library has broken its promise.
set(release ${CMAKE_CURRENT_SOURCE_DIR}/ab0420b)
add_test(NAME released.unedited COMMAND sha256sum --check --quiet ${release}.sha256
         WORKING_DIRECTORY ${release})

# add_released_program(<name> <pattern that its output must match> <library> <source>...)
function(add_released_program name output library)
  list(TRANSFORM ARGN PREPEND ${release}/)
  add_executable(released_${name} ${ARGN})
  target_link_libraries(released_${name} PRIVATE ${library} shardstep_warnings)
  add_test(NAME released.${name} COMMAND released_${name})
  if(output)
    set_tests_properties(released.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${output}")
  endif()
endfunction()

add_released_program(any_rule "" shardstep_kernels any_rule.cpp)
add_released_program(step "^reached 0\\.5 on " shardstep_kernels examples/step.cpp)
add_released_program(zero2_by_hand "the same bits" shardstep_kernels examples/zero2_by_hand.cpp)
add_released_program(own_rule "^reached -0\\.5, 0\\.25 and 0\\.5 on " shardstep::shardstep
  examples/own_rule/main.cpp)

if(CMAKE_C_COMPILER_LOADED)
  add_released_program(c_trainer "^reached 0\\.500\n" shardstep_step_kernels
    examples/c_trainer/steps.cpp examples/c_trainer/trainer.c)
else()
  shardstep_skip_test(released.c_trainer "it needs a C compiler")
endif()
if(TARGET shardstep::eigen)
  add_released_program(eigen "" "shardstep_kernels;shardstep::eigen" examples/eigen/main.cpp)
else()
  shardstep_skip_test(released.eigen "SHARDSTEP_EIGEN and SHARDSTEP_BUILD_EXAMPLES are off")
endif()
if(TARGET shardstep::torch)
  add_released_program(libtorch "" "shardstep_step_kernels;shardstep::torch"
    examples/libtorch/main.cpp)
else()
  shardstep_skip_test(released.libtorch "SHARDSTEP_TORCH is off")
endif()

# The snippets call functions that they only declare, so they are compiled and not linked.
add_library(released_snippets OBJECT
  ${release}/docs/others.cpp ${release}/docs/steps.cpp ${release}/docs/zero.cpp)
target_link_libraries(released_snippets PRIVATE shardstep_kernels shardstep::io shardstep_warnings)
if(TARGET shardstep::mpi)
  target_sources(released_snippets PRIVATE ${release}/docs/mpi.cpp)
  target_link_libraries(released_snippets PRIVATE shardstep::mpi)
endif()
if(TARGET shardstep_cuda_stand_in AND SHARDSTEP_NCCL_HEADERS)
  target_sources(released_snippets PRIVATE ${release}/docs/cuda.cpp)
  target_link_libraries(released_snippets PRIVATE shardstep_cuda_stand_in)
endif()
