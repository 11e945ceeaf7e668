# The stand-in tests need only the CUDA and NCCL headers: no nvcc, library, driver or GPU.
set(hints ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT)
find_path(SHARDSTEP_CUDA_HEADERS cuda_bf16.h
  HINTS ${hints} PATHS ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
find_path(SHARDSTEP_NCCL_HEADERS nccl.h
  HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${SHARDSTEP_CUDA_HEADERS} PATH_SUFFIXES include)
find_path(SHARDSTEP_CUBLAS_HEADERS cublas_v2.h HINTS ${SHARDSTEP_CUDA_HEADERS})
mark_as_advanced(SHARDSTEP_CUBLAS_HEADERS SHARDSTEP_CUDA_HEADERS SHARDSTEP_NCCL_HEADERS)

if(NOT SHARDSTEP_CUDA_HEADERS OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR CMAKE_CROSSCOMPILING)
  foreach(name cuda_c_test cuda_kernel_test cuda_muon_test cuda_zero_test nccl_test)
    shardstep_skip_test(${name} "it needs the CUDA headers and a native Linux build")
  endforeach()
  return()
endif()

add_subdirectory(stand_in)

# The comparisons with the CPU hold no kernel. They are compiled once, and linked with the stand-in
# here and with the real runtime in device/.
shardstep_add_test_library(shardstep_test_gpu STATIC SOURCES gpu.cpp
  LIBRARIES shardstep_test_calls shardstep_test_zero)
target_include_directories(shardstep_test_gpu SYSTEM PUBLIC ${SHARDSTEP_CUDA_HEADERS})
shardstep_add_test_library(shardstep_test_kernel_bits OBJECT
  SOURCES kernel_bits_test.cpp step_state_test.cpp LIBRARIES shardstep_test_gpu)
shardstep_add_test_library(shardstep_test_gpu_trainer OBJECT
  SOURCES trainer.cpp zero_bits.cpp LIBRARIES shardstep_test_gpu)
shardstep_add_test_library(shardstep_test_zero_bits OBJECT
  SOURCES checkpoint_test.cpp zero_bits_test.cpp LIBRARIES shardstep_test_gpu shardstep_test_io)
shardstep_add_test_library(shardstep_test_on_stand_in STATIC
  SOURCES on_stand_in.cpp optimizer.cpp LIBRARIES shardstep_test_gpu shardstep_cuda_stand_in)

shardstep_add_test(cuda_kernel_test SOURCES calls.cpp kernel_runtime_test.cpp rule_bits_test.cpp
  LIBRARIES shardstep_test_kernel_bits shardstep_test_on_stand_in)
shardstep_add_test(cuda_zero_test SOURCES dropped_wait_test.cpp offload_test.cpp profiler_test.cpp zero_memory_test.cpp
          zero_streams_test.cpp
  LIBRARIES shardstep_test_zero_bits shardstep_test_gpu_trainer shardstep_test_on_stand_in)
include(dropped_waits.cmake)

if(SHARDSTEP_CUBLAS_HEADERS)
  shardstep_add_test_library(shardstep_test_group_bits OBJECT SOURCES groups_bits_test.cpp
    LIBRARIES shardstep_test_gpu shardstep_test_group_job)
  shardstep_add_test(cuda_muon_test SOURCES groups.cpp muon.cpp muon_runtime_test.cpp
    LIBRARIES shardstep_test_muon_cases shardstep_test_group_bits shardstep_test_gpu_trainer
              shardstep_test_on_stand_in)
  if(SHARDSTEP_NCCL_HEADERS)
    target_sources(cuda_muon_test PRIVATE groups_nccl_test.cpp nccl_ranks.cpp)
  endif()
else()
  shardstep_skip_test(cuda_muon_test "it needs cublas_v2.h")
endif()

if(SHARDSTEP_NCCL_HEADERS)
  shardstep_add_test_library(shardstep_test_nccl_bits OBJECT
    SOURCES nccl_bits_test.cpp nccl_ranks.cpp LIBRARIES shardstep_test_gpu shardstep_test_contract)
  target_include_directories(shardstep_test_nccl_bits SYSTEM PUBLIC ${SHARDSTEP_NCCL_HEADERS})
  shardstep_add_test(nccl_test SOURCES nccl_failure_test.cpp nccl_lifetime_test.cpp
    LIBRARIES shardstep_test_nccl_bits shardstep_test_gpu_trainer shardstep_test_on_stand_in)
else()
  shardstep_skip_test(nccl_test "it needs nccl.h")
endif()

# The C API's files for the GPU, all under the host compiler.
if(SHARDSTEP_CUBLAS_HEADERS AND SHARDSTEP_NCCL_HEADERS)
  set(c_files ${PROJECT_SOURCE_DIR}/src/c/cuda/device.cu ${PROJECT_SOURCE_DIR}/src/c/cuda/nccl.cpp)
  set_source_files_properties(${c_files} PROPERTIES LANGUAGE CXX)
  shardstep_add_test_library(shardstep_test_c_bits OBJECT
    SOURCES c_bits_test.cpp LIBRARIES shardstep_test_gpu shardstep_test_c_job)
  target_include_directories(shardstep_test_c_bits SYSTEM PUBLIC ${SHARDSTEP_NCCL_HEADERS})
  shardstep_add_test(cuda_c_test SOURCES c_runtime_test.cpp ${c_files}
    LIBRARIES shardstep_test_c_bits shardstep_test_on_stand_in)
  _shardstep_set_c_choices(cuda_c_test "adamw;muon" fp32)
else()
  shardstep_skip_test(cuda_c_test "it needs cublas_v2.h and nccl.h")
endif()

if(TARGET shardstep::cuda)
  add_subdirectory(device)
else()
  shardstep_skip_test(cuda_device_test "SHARDSTEP_CUDA is off")
endif()
