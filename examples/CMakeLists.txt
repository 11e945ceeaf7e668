shardstep_require(Eigen3)
add_subdirectory(train_gpt)
add_subdirectory(c_trainer)
add_subdirectory(eigen)
add_subdirectory(own_rule)
if(TARGET shardstep::torch)
  add_subdirectory(libtorch)
endif()
if(TARGET shardstep::nccl)
  add_subdirectory(train_cuda)
endif()

# The README's two programs.
foreach(name step zero)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE shardstep_kernels shardstep_warnings)
  target_compile_options(${name} PRIVATE -O0)  # The work is in the kernels, which are at -O2.
endforeach()

# This one takes its kernels from a plain include. It is too small to need them optimised.
add_executable(zero2_by_hand zero2_by_hand.cpp)
target_link_libraries(zero2_by_hand PRIVATE shardstep::shardstep shardstep_warnings)
target_compile_options(zero2_by_hand PRIVATE -O0)

if(SHARDSTEP_BUILD_TESTS)
  add_test(NAME example_step COMMAND step)
  set_tests_properties(example_step PROPERTIES PASS_REGULAR_EXPRESSION "^reached 0\\.5 on ")
  add_test(NAME example_zero COMMAND zero)
  string(REPEAT "rank [0-3] reached 1\\.50\n" 4 four_lines)
  set_tests_properties(example_zero PROPERTIES PASS_REGULAR_EXPRESSION "^${four_lines}$" TIMEOUT 600)
  add_test(NAME example_zero2_by_hand COMMAND zero2_by_hand)
endif()
