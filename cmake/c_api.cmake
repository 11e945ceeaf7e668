# shardstep::c, shardstep::c_mpi and shardstep::c_cuda. They are static libraries that the user's own
# build compiles from src/c, and only once something links them. Whatever has C++20 among its usage
# requirements is linked privately, so that the caller's files keep their own standard.

set(SHARDSTEP_C_RULES adamw adam lion adagrad sgd momentum_sgd lamb muon
  CACHE STRING "The rules that the C API is built with")
set(SHARDSTEP_C_PRECISIONS fp32 bf16 fp16 split pure-bf16 compact
  CACHE STRING "The precisions that the C API is built with")

# It may be called again, once there is MPI or CUDA.
function(_shardstep_define_c failure_variable)
  set(failure "")
  _shardstep_check_c_list(SHARDSTEP_C_RULES failure adamw adam lion adagrad sgd momentum_sgd lamb muon)
  _shardstep_check_c_list(SHARDSTEP_C_PRECISIONS failure fp32 bf16 fp16 split pure-bf16 compact)
  if(NOT failure AND "muon" IN_LIST SHARDSTEP_C_RULES)
    _shardstep_provide_components(failure io muon)
  elseif(NOT failure)
    _shardstep_provide_components(failure io)
  endif()
  set(${failure_variable} "${failure}" PARENT_SCOPE)
  if(failure)
    return()
  endif()

  if(NOT TARGET shardstep_c_kernels)
    _shardstep_add_c_kernels(shardstep_c_kernels)
  endif()
  if(TARGET shardstep::mpi AND NOT TARGET shardstep_c_mpi_ranks)
    _shardstep_add_c_library(shardstep_c_mpi_ranks)
    target_link_libraries(shardstep_c_mpi_ranks PUBLIC shardstep::mpi)
    _shardstep_add_mpi_part(shardstep_c_mpi_ranks)
  endif()
  _shardstep_add_c_targets(KERNELS shardstep_c_kernels MUON_PRODUCTS shardstep::muon
    MPI_RANKS shardstep_c_mpi_ranks
    CUDA_RULES ${SHARDSTEP_C_RULES} CUDA_PRECISIONS ${SHARDSTEP_C_PRECISIONS})
endfunction()

# Sets the failure unless the list in `variable` has one or more words, all of them in ARGN.
function(_shardstep_check_c_list variable failure_variable)
  set(unknown "${${variable}}")
  list(REMOVE_ITEM unknown ${ARGN})
  if(NOT unknown STREQUAL "" OR "${${variable}}" STREQUAL "")
    set(${failure_variable} "${variable} is '${${variable}}'; list one or more of ${ARGN}." PARENT_SCOPE)
  endif()
endfunction()

# It may go into a shared library, and must compile under flags that the caller meant for C.
function(_shardstep_add_c_library target)
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${ARGN})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fexceptions;-frtti;-Wno-error>")
endfunction()

# A library with the kernels and the bodies that the C API calls.
function(_shardstep_add_c_kernels target)
  _shardstep_add_c_library(${target})
  shardstep_add_kernels(${target} KERNELS_ONLY
    RULES ${SHARDSTEP_C_RULES} PRECISIONS ${SHARDSTEP_C_PRECISIONS})
  _shardstep_add_part(${target} threads comm/detail/threads.ipp)
  _shardstep_add_part(${target} zero zero/detail/zero.ipp)
  _shardstep_add_part(${target} io io/detail/io.ipp)
  target_link_libraries(${target} PRIVATE shardstep::io)
  if("muon" IN_LIST SHARDSTEP_C_RULES)
    _shardstep_c_sources(sources)
    target_sources(${target} PRIVATE "${sources}/muon_products.cpp")
    set_source_files_properties("${sources}/muon_products.cpp" PROPERTIES
      COMPILE_OPTIONS "-O2;-fno-fast-math" SKIP_UNITY_BUILD_INCLUSION ON)
    target_link_libraries(${target} PRIVATE shardstep::muon)
  endif()
endfunction()

# Defines those of the three targets that are possible and missing. KERNELS, MUON_PRODUCTS and
# MPI_RANKS name what they link for the compiled parts of the C++ library.
function(_shardstep_add_c_targets)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "KERNELS;MUON_PRODUCTS;MPI_RANKS" "CUDA_RULES;CUDA_PRECISIONS")
  _shardstep_c_sources(sources)

  if(NOT TARGET shardstep_c)
    set(files cpu errors files layout optimizer ranks steps structs)
    list(TRANSFORM files REPLACE ".+" "${sources}/\\0.cpp")
    _shardstep_add_c_library(shardstep_c ${files})
    # Parsing the library's headers is most of a file's cost, for all but the device.
    set_target_properties(shardstep_c PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    set_source_files_properties("${sources}/cpu.cpp" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_compile_options(shardstep_c PRIVATE -fno-fast-math)
    target_include_directories(shardstep_c INTERFACE
      $<TARGET_PROPERTY:shardstep::shardstep,INTERFACE_INCLUDE_DIRECTORIES>)
    target_link_libraries(shardstep_c PRIVATE ${arg_KERNELS})
    if("muon" IN_LIST SHARDSTEP_C_RULES)
      target_link_libraries(shardstep_c PRIVATE ${arg_MUON_PRODUCTS})
    endif()
    _shardstep_set_c_choices(shardstep_c "${SHARDSTEP_C_RULES}" "${SHARDSTEP_C_PRECISIONS}")
  endif()

  if(TARGET shardstep::mpi AND NOT TARGET shardstep_c_mpi)
    _shardstep_add_c_library(shardstep_c_mpi "${sources}/mpi.cpp")
    target_compile_definitions(shardstep_c_mpi PUBLIC SHARDSTEP_C_MPI)
    target_link_libraries(shardstep_c_mpi
      PUBLIC shardstep_c MPI::MPI_CXX PRIVATE ${arg_KERNELS} ${arg_MPI_RANKS})
  endif()

  if(TARGET shardstep::cuda AND NOT TARGET shardstep_c_cuda)
    add_subdirectory("${sources}/cuda" shardstep_c_cuda)
  endif()

  foreach(component c c_cuda c_mpi)
    if(TARGET shardstep_${component} AND NOT TARGET shardstep::${component})
      _shardstep_add_component(${component} shardstep_${component})
    endif()
  endforeach()
endfunction()

# Tells a device's file its rules and precisions. That takes a header, because nvcc splits a
# definition on its command line at the commas.
function(_shardstep_set_c_choices target rules precisions)
  set(muon "")
  if("muon" IN_LIST rules)
    set(muon "#define SHARDSTEP_DETAIL_C_MUON")
  endif()
  list(TRANSFORM precisions REPLACE "^(bf16|fp16)$" "mixed_\\1")
  list(TRANSFORM precisions REPLACE "-" "_")
  list(TRANSFORM precisions PREPEND precision::)
  foreach(list rules precisions)
    list(REMOVE_DUPLICATES ${list})
    list(JOIN ${list} ", " ${list})
  endforeach()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/shardstep_c_choices/${target}")
  file(CONFIGURE OUTPUT "${folder}/shardstep_c_choices.hpp" @ONLY CONTENT [[
// Generated by CMake: what @target@ is built with.
#define SHARDSTEP_DETAIL_C_RULES @rules@
#define SHARDSTEP_DETAIL_C_PRECISIONS @precisions@
@muon@
]])
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()

# An installed package has src/ in this file's folder, and the source tree has it beside that.
function(_shardstep_c_sources result)
  set(parent "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  if(NOT EXISTS "${parent}/src")
    cmake_path(GET parent PARENT_PATH parent)
  endif()
  set(${result} "${parent}/src/c" PARENT_SCOPE)
endfunction()
