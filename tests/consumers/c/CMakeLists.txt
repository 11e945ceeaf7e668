# A user's C project, which gets shardstep by FetchContent if given SOURCE, else by find_package.
cmake_minimum_required(VERSION 3.24)
project(c_consumer LANGUAGES C CXX)

add_compile_options(-Wall -Wextra -Wpedantic -Werror -fno-exceptions)
set(SHARDSTEP_C_RULES sgd)
set(SHARDSTEP_C_PRECISIONS fp32)
if(SOURCE)
  set(SHARDSTEP_C ON)
  set(SHARDSTEP_MPI ON)
  include(FetchContent)
  FetchContent_Declare(shardstep SOURCE_DIR "${SOURCE}")
  FetchContent_MakeAvailable(shardstep)
else()
  find_package(shardstep 0.1 REQUIRED COMPONENTS c mpi)
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)

# None is in the default build, which must then compile nothing of shardstep's.
add_executable(in_c EXCLUDE_FROM_ALL program.c)
target_link_libraries(in_c PRIVATE shardstep::c_mpi)
add_library(shared SHARED EXCLUDE_FROM_ALL program.c)
target_link_libraries(shared PRIVATE shardstep::c_mpi)
configure_file(program.c program.cpp COPYONLY)
add_executable(in_cxx17 EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/program.cpp)
target_link_libraries(in_cxx17 PRIVATE shardstep::c)
