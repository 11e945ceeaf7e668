# Linked privately, so that C++20 is not asked of whatever links c_steps.
add_library(c_steps STATIC steps.cpp)
target_link_libraries(c_steps PRIVATE shardstep_step_kernels shardstep_warnings)
target_include_directories(c_steps PUBLIC .)

# CMake would take the build machine's C compiler.
if(CMAKE_CROSSCOMPILING AND NOT CMAKE_C_COMPILER)
  message(STATUS "Skipping c_trainer, because the toolchain file sets no CMAKE_C_COMPILER")
  return()
endif()
enable_language(C)
add_executable(c_trainer trainer.c)
set_target_properties(c_trainer PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(c_trainer PRIVATE -Wall -Wextra -Wpedantic -Wconversion)
target_link_libraries(c_trainer PRIVATE c_steps)
if(SHARDSTEP_BUILD_TESTS)
  add_test(NAME example_c_trainer COMMAND c_trainer)
  set_tests_properties(example_c_trainer PROPERTIES PASS_REGULAR_EXPRESSION "^reached 0\\.500\n")
endif()
