if(TARGET shardstep::cuda)
  add_executable(cuda_benchmark benchmark.cu)
  target_link_libraries(cuda_benchmark PRIVATE shardstep::cuda shardstep_kernels shardstep_warnings)
endif()

# The stand-in for CUDA comes with the tests.
if(TARGET shardstep_cuda_stand_in)
  add_executable(pipeline_benchmark pipeline.cpp)
  target_link_libraries(pipeline_benchmark
    PRIVATE shardstep_cuda_stand_in shardstep_kernels shardstep_warnings)
  target_link_options(pipeline_benchmark PRIVATE LINKER:--wrap=pread,--wrap=pwrite)
endif()
