if(NOT TARGET shardstep_mpi_ranks)
  message(STATUS "Building without examples/finetune, which needs MPI")
  return()
endif()

add_executable(finetune main.cpp)
shardstep_use_libtorch(finetune)
target_link_libraries(finetune PRIVATE shardstep::io shardstep_flags shardstep_mpi_ranks)
