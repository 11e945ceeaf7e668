# Settings for the project's own tests, examples and benchmarks. None of them reaches a consumer.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_library(shardstep_warnings INTERFACE)
target_compile_options(shardstep_warnings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic -Wconversion -Wshadow>)

if(SHARDSTEP_BUILD_EXAMPLES)
  _shardstep_provide_components(failure eigen io)
else()
  _shardstep_provide_components(failure io)
endif()
if(failure)
  message(FATAL_ERROR "${failure}")
endif()

# Our own programs use MPI where there is one, and say so where there is not.
if(NOT CMAKE_CROSSCOMPILING)
  set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Leave out MPI's deprecated C++ bindings")
  _shardstep_provide_components(failure mpi)
  if(failure)
    message(STATUS "Building without MPI: ${failure}")
  endif()
endif()

if(TARGET shardstep::cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "CUDA architectures")
  endif()
  enable_language(CUDA)
  # The code that nvcc generates for the host is not clean under the other three.
  target_compile_options(shardstep_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
endif()

# Every built-in rule and precision, compiled once for all programs.
add_library(shardstep_kernels STATIC EXCLUDE_FROM_ALL)
target_link_libraries(shardstep_kernels PRIVATE shardstep_warnings)
set_property(TARGET shardstep_kernels PROPERTY POSITION_INDEPENDENT_CODE ON)  # for peer_bridge
shardstep_add_kernels(shardstep_kernels)
