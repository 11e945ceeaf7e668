# Takes the place of the CUDA runtime, cuBLAS and NCCL at link time. Whatever links it can include
# the library's .cuh headers under the host compiler.
find_package(Threads REQUIRED)
add_library(shardstep_cuda_stand_in STATIC
  fenced.cpp graphs.cpp memory.cpp runtime.cpp streams.cpp)
target_include_directories(shardstep_cuda_stand_in PUBLIC ../..)
target_include_directories(shardstep_cuda_stand_in SYSTEM PUBLIC ${SHARDSTEP_CUDA_HEADERS})
target_compile_definitions(shardstep_cuda_stand_in
  INTERFACE SHARDSTEP_DETAIL_HOST_LAUNCH="cuda/stand_in/host_launch.hpp")
target_link_libraries(shardstep_cuda_stand_in
  PUBLIC shardstep::shardstep Threads::Threads ${CMAKE_DL_LIBS} PRIVATE shardstep_warnings)

if(SHARDSTEP_CUBLAS_HEADERS)
  target_sources(shardstep_cuda_stand_in PRIVATE cublas.cpp)
  set_source_files_properties(cublas.cpp PROPERTIES COMPILE_OPTIONS -O2)
  target_include_directories(shardstep_cuda_stand_in SYSTEM PUBLIC ${SHARDSTEP_CUBLAS_HEADERS})
endif()

if(SHARDSTEP_NCCL_HEADERS)
  target_sources(shardstep_cuda_stand_in PRIVATE nccl_communicators.cpp nccl_operations.cpp)
  target_include_directories(shardstep_cuda_stand_in SYSTEM PUBLIC ${SHARDSTEP_NCCL_HEADERS})
endif()
