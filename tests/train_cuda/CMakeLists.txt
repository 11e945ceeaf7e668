# The example's own sources, built by the host compiler against the stand-ins for CUDA and NCCL.
if(TARGET shardstep_cuda_stand_in AND SHARDSTEP_NCCL_HEADERS)
  set(sources graph.cu mlp.cu sharded.cu job.cpp rank.cpp)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/examples/train_cuda/)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  shardstep_add_test(train_cuda_test SOURCES ${sources} job_test.cpp training_test.cpp
                     LIBRARIES shardstep_cuda_stand_in shardstep_kernels)
  target_include_directories(train_cuda_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
  if(TARGET shardstep_flags)
    target_sources(train_cuda_test PRIVATE ${PROJECT_SOURCE_DIR}/examples/train_cuda/settings.cpp)
    target_link_libraries(train_cuda_test PRIVATE shardstep_flags)
  endif()
else()
  message(STATUS "Skipping the tests of train_cuda, for want of CUDA's and NCCL's headers")
endif()

if(TARGET train_cuda)
  add_test(NAME train_cuda_without_gpu
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/without_gpu.sh $<TARGET_FILE:train_cuda>)
endif()
