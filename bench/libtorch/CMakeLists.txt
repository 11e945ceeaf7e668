add_executable(libtorch_benchmark main.cpp)
shardstep_use_libtorch(libtorch_benchmark)

if(TARGET shardstep_mpi_ranks)
  add_executable(libtorch_zero_benchmark zero.cpp)
  shardstep_use_libtorch(libtorch_zero_benchmark)
  target_link_libraries(libtorch_zero_benchmark PRIVATE shardstep_mpi_ranks)
endif()
