# A user's CUDA project, which gets shardstep by FetchContent if given SOURCE, else by find_package.
cmake_minimum_required(VERSION 3.24)
project(cuda_consumer LANGUAGES CXX)

if(SOURCE)
  set(SHARDSTEP_NCCL ON)
  include(FetchContent)
  FetchContent_Declare(shardstep SOURCE_DIR "${SOURCE}")
  FetchContent_MakeAvailable(shardstep)
else()
  find_package(shardstep 0.1 REQUIRED COMPONENTS cuda nccl)
endif()
enable_language(CUDA)

add_executable(program program.cu)
target_link_libraries(program PRIVATE shardstep::nccl)
shardstep_add_kernels(program KERNELS_ONLY RULES lion PRECISIONS fp32)
