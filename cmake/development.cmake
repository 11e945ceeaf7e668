# Settings for the project's own tests, examples and benchmarks. None of them reaches a consumer.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# GCC spends a tenth of its time collecting garbage, unless it may keep up to a gigabyte of it.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=1048576>)

# In a cross build CMake would take the build machine's C compiler.
if(CMAKE_C_COMPILER OR NOT CMAKE_CROSSCOMPILING)
  enable_language(C)
  set(CMAKE_C_STANDARD 99)
  set(CMAKE_C_EXTENSIONS OFF)
endif()

add_library(shardstep_warnings INTERFACE)
target_compile_options(shardstep_warnings INTERFACE
  $<$<COMPILE_LANGUAGE:C,CXX>:-Wall -Wextra -Wpedantic -Wconversion -Wshadow>)

_shardstep_provide_components(failure eigen io muon)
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
  _shardstep_provide_components(failure muon_cuda)
  if(failure)
    message(STATUS "Building without Muon on the GPU: ${failure}")
  endif()
  # The code that nvcc generates for the host is not clean under the other three.
  target_compile_options(shardstep_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
endif()

# Every built-in rule and precision, compiled once for all programs. The bodies of ZeRO and the rest
# are a library of their own, so that a program that only steps need not wait for them.
add_library(shardstep_step_kernels STATIC EXCLUDE_FROM_ALL)
target_link_libraries(shardstep_step_kernels PRIVATE shardstep_warnings)
set_property(TARGET shardstep_step_kernels PROPERTY POSITION_INDEPENDENT_CODE ON)  # for peer_bridge
shardstep_add_kernels(shardstep_step_kernels KERNELS_ONLY)

add_library(shardstep_kernels STATIC EXCLUDE_FROM_ALL)
target_link_libraries(shardstep_kernels PUBLIC shardstep_step_kernels PRIVATE shardstep_warnings)
_shardstep_add_parts(shardstep_kernels TRUE)

# The time goes into the kernels, the disk and the network, so more optimisation would only slow the
# build. Configs are read once, and `any_rule` only hands arrays to the kernels.
target_compile_options(shardstep_kernels PRIVATE $<$<CONFIG:Release>:-O1>)
foreach(part configs any_rule)
  set_property(SOURCE ${PROJECT_BINARY_DIR}/shardstep_kernels/shardstep_kernels/${part}.cpp
               APPEND PROPERTY COMPILE_OPTIONS -O0)
endforeach()

# MPI's bodies are apart, so that only the programs that use MPI load it.
if(TARGET shardstep::mpi)
  add_library(shardstep_mpi_ranks STATIC EXCLUDE_FROM_ALL)
  target_link_libraries(shardstep_mpi_ranks PUBLIC shardstep::mpi PRIVATE shardstep_warnings)
  target_compile_options(shardstep_mpi_ranks PRIVATE $<$<CONFIG:Release>:-O1>)
  _shardstep_add_mpi_part(shardstep_mpi_ranks)
endif()

if(TARGET shardstep::torch)
  include(${CMAKE_CURRENT_LIST_DIR}/libtorch_programs.cmake)
endif()

# Muon's products on the CPU, for the C API and the tests. Eigen crawls at -O0.
add_library(shardstep_muon_products STATIC EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/src/c/muon_products.cpp)
target_link_libraries(shardstep_muon_products
  PUBLIC shardstep::muon shardstep_step_kernels PRIVATE shardstep_warnings)
target_compile_options(shardstep_muon_products PRIVATE -O1)

# The C API, on the libraries above. It only hands arrays to them, so it is not optimised. Its GPU
# has one rule and precision, since nvcc takes long over each. With SHARDSTEP_C on, it is built as it
# is for users instead.
if(NOT SHARDSTEP_C)
  add_library(shardstep_c_support INTERFACE)
  target_link_libraries(shardstep_c_support INTERFACE shardstep_kernels shardstep_warnings)
  target_compile_options(shardstep_c_support INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  _shardstep_add_c_targets(KERNELS shardstep_c_support MUON_PRODUCTS shardstep_muon_products
    MPI_RANKS shardstep_mpi_ranks CUDA_RULES adamw CUDA_PRECISIONS fp32)
endif()
