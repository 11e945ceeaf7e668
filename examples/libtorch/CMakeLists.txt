add_executable(libtorch_trainer main.cpp)
target_link_libraries(libtorch_trainer PRIVATE shardstep::torch shardstep_step_kernels shardstep_warnings)
# The time goes into libtorch and the kernels, so optimising this file would only slow the build.
target_compile_options(libtorch_trainer PRIVATE -O0)
if(SHARDSTEP_BUILD_TESTS)
  add_test(NAME example_libtorch COMMAND libtorch_trainer)
endif()
