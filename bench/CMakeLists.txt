option(SHARDSTEP_BENCH_DRIVER "Link step_benchmark, which needs Google Benchmark for the target" ON)

add_library(bench_workloads STATIC floor.cpp scenario.cpp summary.cpp trial.cpp)
target_link_libraries(bench_workloads PUBLIC shardstep_step_kernels shardstep_warnings)
set_property(TARGET bench_workloads PROPERTY POSITION_INDEPENDENT_CODE ON)  # for peer_bridge

# The floor's loops, once for each vector width. As for the kernels, the build type has no say.
function(add_floor_loops bytes)
  add_library(bench_floor_${bytes} OBJECT floor_loops.cpp)
  target_compile_definitions(bench_floor_${bytes} PRIVATE FLOOR_VECTOR_BYTES=${bytes})
  target_compile_options(bench_floor_${bytes} PRIVATE -O2 ${ARGN})
  target_link_libraries(bench_floor_${bytes} PRIVATE shardstep::shardstep shardstep_warnings)
  set_property(TARGET bench_floor_${bytes} PROPERTY POSITION_INDEPENDENT_CODE ON)
  target_sources(bench_workloads PRIVATE $<TARGET_OBJECTS:bench_floor_${bytes}>)
endfunction()
add_floor_loops(16)
if(SHARDSTEP_TARGETS_X86_64)
  add_floor_loops(32 -mavx2)
  add_floor_loops(64 -mavx512f)
endif()

if(SHARDSTEP_BENCH_DRIVER)
  shardstep_require(benchmark)
  add_executable(step_benchmark main.cpp)
  target_link_libraries(step_benchmark PRIVATE bench_workloads benchmark::benchmark)
endif()

# What peers/compare.py loads.
add_library(peer_bridge MODULE peers/bridge.cpp peers/rules_bridge.cpp)
target_link_libraries(peer_bridge PRIVATE bench_workloads)
set_target_properties(peer_bridge PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

# What peers/compare_muon.py loads. Eigen is only as fast as its flags allow.
if(NOT CMAKE_CROSSCOMPILING)
  add_library(muon_bridge MODULE EXCLUDE_FROM_ALL peers/muon_bridge.cpp)
  target_link_libraries(muon_bridge PRIVATE shardstep::muon shardstep_step_kernels shardstep_warnings)
  # GCC 12 warns falsely about the AVX-512 intrinsics that Eigen uses.
  target_compile_options(muon_bridge PRIVATE
    -march=native $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set_target_properties(muon_bridge PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()

# `run --compile-time` times these files by themselves; building them here keeps them from rotting.
add_library(bench_one_step OBJECT one_step.cpp one_trainer.cpp)
target_link_libraries(bench_one_step PRIVATE shardstep_kernels shardstep::io shardstep_warnings)

add_executable(memory_benchmark memory/main.cpp)
target_link_libraries(memory_benchmark PRIVATE shardstep_kernels shardstep_warnings)

add_executable(precision_benchmark memory/precisions.cpp)
target_link_libraries(precision_benchmark PRIVATE shardstep_kernels shardstep::io shardstep_warnings)
target_compile_options(precision_benchmark PRIVATE -O1)  # The time goes into kernels and the disk.

add_executable(checkpoint_benchmark checkpoint/main.cpp)
target_link_libraries(checkpoint_benchmark PRIVATE shardstep_kernels shardstep::io shardstep_warnings)
add_executable(background_benchmark checkpoint/background.cpp)
target_link_libraries(background_benchmark PRIVATE shardstep_kernels shardstep::io shardstep_warnings)
target_compile_options(background_benchmark PRIVATE -O1)  # The time goes into the library.

if(TARGET shardstep::mpi)
  add_executable(zero_benchmark zero/iteration.cpp)
  target_link_libraries(zero_benchmark PRIVATE shardstep_kernels shardstep_mpi_ranks shardstep_warnings)
  add_executable(network_benchmark zero/network.cpp)
  target_link_libraries(network_benchmark
    PRIVATE shardstep_kernels shardstep::io shardstep_mpi_ranks shardstep_warnings)
  target_compile_options(network_benchmark PRIVATE -O1)  # The time goes into the library and MPI.
endif()

if(TARGET shardstep::c_mpi AND CMAKE_C_COMPILER_LOADED)
  add_executable(c_memory_benchmark memory/c_trainer.c)
  target_link_libraries(c_memory_benchmark PRIVATE shardstep::c_mpi shardstep_warnings)
endif()

add_subdirectory(cuda)
