# cmake/c_api.cmake adds this folder from a function, whose `arg_` variables it reads. It is a folder
# because CMake enables a language only at the top of one, and the caller may not have done so yet.
enable_language(CUDA)

_shardstep_add_c_library(shardstep_c_cuda device.cu)
target_link_libraries(shardstep_c_cuda PUBLIC shardstep_c PRIVATE ${arg_KERNELS} shardstep::cuda)

if(NOT TARGET shardstep::muon_cuda)
  list(REMOVE_ITEM arg_CUDA_RULES muon)
elseif("muon" IN_LIST arg_CUDA_RULES)
  target_link_libraries(shardstep_c_cuda PRIVATE shardstep::muon_cuda)
endif()
if(NOT arg_CUDA_RULES)
  message(FATAL_ERROR "SHARDSTEP_C_RULES has only muon, which on a GPU needs shardstep::muon_cuda.")
endif()
_shardstep_set_c_choices(shardstep_c_cuda "${arg_CUDA_RULES}" "${arg_CUDA_PRECISIONS}")

if(TARGET shardstep::nccl)
  target_sources(shardstep_c_cuda PRIVATE nccl.cpp)
  target_link_libraries(shardstep_c_cuda PRIVATE shardstep::nccl)
  # The caller makes the ncclComm_t, and so needs the header.
  target_include_directories(shardstep_c_cuda SYSTEM INTERFACE
    $<TARGET_PROPERTY:shardstep::nccl,INTERFACE_INCLUDE_DIRECTORIES>)
endif()
target_link_libraries(shardstep_c_cuda INTERFACE CUDA::toolkit)
