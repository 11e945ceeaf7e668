# What can be known of the CUDA code from the compiler's output alone. None of it needs a GPU.
if(NOT TARGET shardstep::cuda)
  return()
endif()

add_executable(cuda_count_gpus EXCLUDE_FROM_ALL count_gpus.cu)

# Every kernel, for the architectures that we support. ptxas refuses one that spills or has other
# local memory, and check_ptx.py reads the PTX that is kept.
set(kept ${CMAKE_CURRENT_BINARY_DIR}/kept)
file(MAKE_DIRECTORY ${kept})
add_executable(cuda_all_kernels EXCLUDE_FROM_ALL all_kernels.cu)
set_target_properties(cuda_all_kernels PROPERTIES CUDA_ARCHITECTURES "80-real;90-real")
target_compile_options(cuda_all_kernels PRIVATE
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error
  --keep --keep-dir=${kept})
target_link_libraries(cuda_all_kernels PRIVATE shardstep::cuda shardstep_warnings)

# Each header alone, and twice for its guard. Stopping at PTX is several times as fast.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
  ${PROJECT_SOURCE_DIR}/include/*.cuh)
add_library(cuda_headers OBJECT EXCLUDE_FROM_ALL)
set_target_properties(cuda_headers PROPERTIES CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 80-virtual)
if(TARGET shardstep::nccl)
  target_link_libraries(cuda_headers PRIVATE shardstep::nccl)
else()
  target_link_libraries(cuda_headers PRIVATE shardstep::cuda)
  list(FILTER headers EXCLUDE REGEX nccl)
endif()
if(TARGET shardstep::muon_cuda)
  target_link_libraries(cuda_headers PRIVATE shardstep::muon_cuda)
else()
  list(FILTER headers EXCLUDE REGEX muon)
  shardstep_skip_test(cuda_headers.muon "it needs cuBLAS")
endif()
foreach(header IN LISTS headers)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/headers/${header}.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include <${header}>\n#include <${header}>\n")
  target_sources(cuda_headers PRIVATE ${source})
endforeach()
