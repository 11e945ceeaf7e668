add_executable(eigen_trainer main.cpp)
target_link_libraries(eigen_trainer PRIVATE shardstep::eigen shardstep_kernels shardstep_warnings)
# The model is tiny, so optimising it would only slow the build.
target_compile_options(eigen_trainer PRIVATE -O0)
if(SHARDSTEP_BUILD_TESTS)
  add_test(NAME example_eigen COMMAND eigen_trainer)
endif()
