# A user's project, which gets shardstep by FetchContent if given GIT_URL, else by find_package.
cmake_minimum_required(VERSION 3.24)
project(trainer LANGUAGES C CXX)
enable_testing()

if(GIT_URL)
  set(SHARDSTEP_IO ON)
  include(FetchContent)
  FetchContent_Declare(shardstep GIT_REPOSITORY ${GIT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(shardstep)
else()
  find_package(shardstep 0.1 REQUIRED)
endif()

add_executable(plain_include adamw_step.cpp)
target_link_libraries(plain_include PRIVATE shardstep::shardstep)
add_test(NAME plain_include COMMAND plain_include ${BASELINE_ISA})

add_executable(kernels_in_executable adamw_step.cpp)
shardstep_add_kernels(kernels_in_executable KERNELS_ONLY RULES adamw PRECISIONS fp32)
add_test(NAME kernels_in_executable COMMAND kernels_in_executable ${BEST_ISA})

add_library(static_kernels STATIC)
shardstep_add_kernels(static_kernels KERNELS_ONLY RULES adamw shardstep::adamw PRECISIONS fp32)
add_executable(kernels_in_static_library adamw_step.cpp)
target_link_libraries(kernels_in_static_library static_kernels)
add_test(NAME kernels_in_static_library COMMAND kernels_in_static_library ${BEST_ISA})

# This one has the compiled bodies too, and its users hide their symbols as it does.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_library(shared_kernels SHARED)
shardstep_add_kernels(shared_kernels RULES trainer::momentum PRECISIONS bf16 HEADERS momentum.hpp)
add_executable(own_rule_in_shared_library momentum_step.cpp)
target_link_libraries(own_rule_in_shared_library PRIVATE shared_kernels)
add_test(NAME own_rule_in_shared_library COMMAND own_rule_in_shared_library ${BEST_ISA})

if(TARGET shardstep::io)
  add_executable(zero_in_shared_library save_and_load.cpp)
  target_link_libraries(zero_in_shared_library PRIVATE shared_kernels shardstep::io)
  add_test(NAME zero_in_shared_library COMMAND zero_in_shared_library compiled)

  # Another layout of std::vector must not reach the compiled bodies.
  add_executable(zero_with_another_abi EXCLUDE_FROM_ALL other_abi.cpp)
  target_link_libraries(zero_with_another_abi PRIVATE shared_kernels)
  target_compile_definitions(zero_with_another_abi PRIVATE _GLIBCXX_DEBUG)
  add_test(NAME zero_with_another_abi
    COMMAND ${CMAKE_COMMAND} --build ${CMAKE_BINARY_DIR} --target zero_with_another_abi)
  set_tests_properties(zero_with_another_abi PROPERTIES
    PASS_REGULAR_EXPRESSION "undefined.*build_with_the_library_flags_of_the_kernels")

  add_executable(zero_by_plain_include save_and_load.cpp)
  target_link_libraries(zero_by_plain_include PRIVATE shardstep::io)
  add_test(NAME zero_by_plain_include COMMAND zero_by_plain_include inline)
endif()

add_executable(c_program c_program.c)
target_link_libraries(c_program PRIVATE static_kernels)
add_test(NAME c_program COMMAND c_program)

# The host kernels, reached from a file that nvcc compiles. It needs no GPU.
if(WITH_CUDA)
  enable_language(CUDA)
  configure_file(adamw_step.cpp adamw_step.cu COPYONLY)
  add_executable(cuda_program ${CMAKE_CURRENT_BINARY_DIR}/adamw_step.cu)
  target_link_libraries(cuda_program PRIVATE static_kernels)
  add_test(NAME cuda_program COMMAND cuda_program ${BEST_ISA})
endif()
