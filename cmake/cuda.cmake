# How shardstep::cuda, shardstep::muon_cuda and shardstep::nccl are found.
#
# Nothing here enables the CUDA language, which CMake allows only in the caller's own directory. A
# caller that does so afterwards gets our one message for a broken toolkit, and not CMake's log.

# The runtime is left to CMAKE_CUDA_RUNTIME_LIBRARY, so that a program never holds two.
function(_shardstep_define_cuda failure_variable)
  _shardstep_find_nvcc(nvcc failure)
  if(NOT failure)
    _shardstep_try_nvcc("${nvcc}" failure)
  endif()
  if(NOT failure)
    if(NOT CUDAToolkit_ROOT)
      cmake_path(GET nvcc PARENT_PATH CUDAToolkit_ROOT)
    endif()
    find_package(CUDAToolkit QUIET)
    if(NOT CUDAToolkit_FOUND)
      string(CONCAT failure "shardstep::cuda needs the CUDA runtime's headers and library, and "
        "found none beside ${nvcc}. Install them, or set CUDAToolkit_ROOT to their prefix.")
    endif()
  endif()
  set(${failure_variable} "${failure}" PARENT_SCOPE)
  if(failure)
    return()
  endif()

  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
  # NVTX loads a profiler with dlopen.
  _shardstep_add_component(cuda shardstep::shardstep CUDA::toolkit ${CMAKE_DL_LIBS})
  # An offloaded update starts its threads from a .cu file. OpenMP's own target covers only C++.
  if(SHARDSTEP_USE_OPENMP AND TARGET OpenMP::OpenMP_CXX
     AND SHARDSTEP_NVCC_HOST_ID STREQUAL CMAKE_CXX_COMPILER_ID)
    string(REPLACE " " "," flags "${OpenMP_CXX_FLAGS}")
    target_compile_options(shardstep::cuda INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${flags}>")
  endif()
endfunction()

# The compiler that the caller named, in any of CMake's ways, or else the first in the usual places.
function(_shardstep_find_nvcc result failure_variable)
  if(CMAKE_CUDA_COMPILER)
    list(GET CMAKE_CUDA_COMPILER 0 name)
    set(search NAMES "${name}")
    set(where "as CMAKE_CUDA_COMPILER, which is ${name}")
  elseif(DEFINED ENV{CUDACXX})
    get_filename_component(name "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS ignored)
    set(search NAMES "${name}")
    set(where "as CUDACXX, which is $ENV{CUDACXX}")
  elseif(CUDAToolkit_ROOT OR DEFINED ENV{CUDAToolkit_ROOT})
    if(NOT CUDAToolkit_ROOT)
      set(CUDAToolkit_ROOT "$ENV{CUDAToolkit_ROOT}")
    endif()
    set(search NAMES nvcc PATHS "${CUDAToolkit_ROOT}" PATH_SUFFIXES bin NO_DEFAULT_PATH)
    set(where "under CUDAToolkit_ROOT, which is ${CUDAToolkit_ROOT}")
  else()
    set(search NAMES nvcc PATHS ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
    set(where "on PATH or in /usr/local/cuda")
  endif()
  find_program(_shardstep_nvcc ${search} NO_CACHE)
  set(failure "")
  if(NOT _shardstep_nvcc OR NOT EXISTS "${_shardstep_nvcc}")
    string(CONCAT failure "shardstep::cuda needs the CUDA toolkit, 12.0 or later, and found no "
      "nvcc ${where}. Install the toolkit, or set CMAKE_CUDA_COMPILER to the path of its nvcc.")
  endif()
  set(${result} "${_shardstep_nvcc}" PARENT_SCOPE)
  set(${failure_variable} "${failure}" PARENT_SCOPE)
endfunction()

# Compiles a little C++20 as the build will, and caches the host compiler's id if that works.
function(_shardstep_try_nvcc nvcc failure_variable)
  set(${failure_variable} "" PARENT_SCOPE)
  set(flags "$ENV{CUDAFLAGS}")
  if(DEFINED CMAKE_CUDA_FLAGS)
    set(flags "${CMAKE_CUDA_FLAGS}")
  endif()
  separate_arguments(flags NATIVE_COMMAND "${flags}")
  set(host "${CMAKE_CUDA_HOST_COMPILER}")
  if(NOT CMAKE_CUDA_COMPILER_LOADED AND NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(host "$ENV{CUDAHOSTCXX}")
  endif()
  if(host)
    list(APPEND flags "-ccbin=${host}")
  else()
    set(host "the gcc on PATH")
  endif()
  if(SHARDSTEP_NVCC_TRIED STREQUAL "${nvcc};${flags}")
    return()
  endif()

  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  set(problem "")
  if(NOT banner MATCHES "Cuda compilation tools, release ([0-9.]+)")
    set(problem "is not nvcc")
  elseif(CMAKE_MATCH_1 VERSION_LESS 12.0)
    set(problem "is release ${CMAKE_MATCH_1}")
  endif()
  if(problem)
    string(CONCAT failure "shardstep::cuda needs nvcc 12.0 or later, for C++20, but ${nvcc} "
      "${problem}. Set CMAKE_CUDA_COMPILER to the nvcc of a newer toolkit.")
    set(${failure_variable} "${failure}" PARENT_SCOPE)
    return()
  endif()

  set(probe "${CMAKE_BINARY_DIR}/CMakeFiles/shardstep_probe.cu")
  file(WRITE "${probe}" [[
#include <concepts>
#include <span>
#ifdef __clang__
#pragma message("host_is_clang")
#endif
template <std::floating_point T> __global__ void clear(T* x) { *x = 0; }
void launch(std::span<float> x) { clear<<<1, 1>>>(x.data()); }
]])
  execute_process(COMMAND "${nvcc}" ${flags} -std=c++20 -c "${probe}" -o "${probe}.o"
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    string(REGEX MATCH "[^\n]*(error|fatal|No such file)[^\n]*" reason "${output}")
    if(reason STREQUAL "")
      string(STRIP "${output}" reason)
    endif()
    string(CONCAT failure "shardstep::cuda needs a host compiler with which nvcc can build C++20, "
      "but with ${host}, ${nvcc} says: \"${reason}\". Set CMAKE_CUDA_HOST_COMPILER to a GCC or "
      "Clang that this toolkit supports.")
    set(${failure_variable} "${failure}" PARENT_SCOPE)
    return()
  endif()
  set(id GNU)
  if(output MATCHES "host_is_clang")
    set(id Clang)
  endif()
  set(SHARDSTEP_NVCC_HOST_ID ${id} CACHE INTERNAL "")
  set(SHARDSTEP_NVCC_TRIED "${nvcc};${flags}" CACHE INTERNAL "")
endfunction()

# Apart from shardstep::muon, so that a program for the CPU does not load cuBLAS.
function(_shardstep_define_muon_cuda failure_variable)
  _shardstep_provide_components(failure muon)
  find_package(CUDAToolkit QUIET)
  find_file(_shardstep_header cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS} NO_CACHE)
  if(NOT failure AND NOT (_shardstep_header AND TARGET CUDA::cublas))
    string(CONCAT failure "shardstep::muon_cuda needs cuBLAS, and found none in the toolkit of "
      "${CUDAToolkit_NVCC_EXECUTABLE}. Install its headers and library (libcublas-dev).")
  endif()
  if(NOT failure)
    _shardstep_add_component(muon_cuda shardstep::muon shardstep::cuda CUDA::cublas)
    # nvcc warns about Eigen's functions for the GPU, even in system headers. We call none of them.
    target_compile_options(shardstep::muon_cuda INTERFACE
      "$<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-diag-suppress=20012,20015>")
  endif()
  set(${failure_variable} "${failure}" PARENT_SCOPE)
endfunction()

# NCCL ships no CMake package before 2.28. ncclCommSplit, which we call, came in 2.18.
function(_shardstep_define_nccl failure_variable)
  if(NOT NCCL_ROOT)
    set(NCCL_ROOT "$ENV{NCCL_ROOT}")
  endif()
  if(NCCL_ROOT)
    set(search PATHS "${NCCL_ROOT}" NO_DEFAULT_PATH)
    set(where "under NCCL_ROOT, which is ${NCCL_ROOT}")
  else()
    cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit)
    set(search HINTS "${toolkit}")
    set(where "in the CUDA toolkit or the system's folders")
  endif()
  find_file(_shardstep_header nccl.h ${search} PATH_SUFFIXES include NO_CACHE)
  # NVIDIA's Python wheels have only the versioned name.
  find_library(_shardstep_library NAMES nccl libnccl.so.2 NAMES_PER_DIR ${search}
    PATH_SUFFIXES lib lib64 NO_CACHE)

  set(problem "")
  if(NOT _shardstep_header)
    set(problem "found no nccl.h ${where}")
  else()
    file(STRINGS "${_shardstep_header}" lines REGEX "^#define NCCL_(MAJOR|MINOR) ")
    list(TRANSFORM lines REPLACE "[^0-9]" "")
    list(JOIN lines "." version)
    if(NOT version VERSION_GREATER_EQUAL 2.18)
      set(problem "${_shardstep_header} is version '${version}'")
    elseif(NOT _shardstep_library)
      set(problem "found no libnccl ${where}")
    endif()
  endif()
  if(problem)
    string(CONCAT failure "shardstep::nccl needs NCCL 2.18 or later, but ${problem}. Install it "
      "(libnccl-dev), or set NCCL_ROOT to the folder that has its include/ and lib/.")
    set(${failure_variable} "${failure}" PARENT_SCOPE)
    return()
  endif()

  _shardstep_add_component(nccl shardstep::cuda "${_shardstep_library}")
  cmake_path(GET _shardstep_header PARENT_PATH include_dir)
  target_include_directories(shardstep::nccl INTERFACE "${include_dir}")
endfunction()
