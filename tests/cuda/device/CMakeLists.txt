# The same comparisons on a real GPU. Only the files that hold kernels are compiled again.
set(skip_code 77)
set(kernels ../calls.cpp ../optimizer.cpp)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CUDA)

shardstep_add_test(cuda_device_test OWN_FLAGS SOURCES on_device.cpp ${kernels}
  LIBRARIES shardstep_test_kernel_bits shardstep_test_zero_bits shardstep_test_gpu_trainer
            shardstep::cuda)
if(TARGET shardstep::nccl AND TARGET shardstep_test_nccl_bits)
  target_link_libraries(cuda_device_test PRIVATE shardstep_test_nccl_bits shardstep::nccl)
  target_sources(cuda_device_test PRIVATE
    nccl_processes.cpp ${PROJECT_SOURCE_DIR}/examples/train_cuda/job.cpp)
  target_include_directories(cuda_device_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
endif()
if(TARGET shardstep::nccl AND TARGET shardstep_test_c_bits)
  target_link_libraries(cuda_device_test PRIVATE shardstep_test_c_bits shardstep::c_cuda)
endif()
if(TARGET shardstep::muon_cuda)
  set_source_files_properties(../groups.cpp ../muon.cpp PROPERTIES LANGUAGE CUDA)
  target_sources(cuda_device_test PRIVATE ../groups.cpp ../muon.cpp)
  target_link_libraries(cuda_device_test PRIVATE
    shardstep_test_group_bits shardstep_test_muon_cases shardstep_test_muon shardstep::muon_cuda)
endif()
target_compile_definitions(cuda_device_test PRIVATE SHARDSTEP_TEST_SKIP_CODE=${skip_code})
# Host code compiles soonest unoptimised, and nvcc optimises the kernels whatever this level is.
set(CMAKE_CUDA_FLAGS_RELEASE -DNDEBUG)
set_tests_properties(cuda_device_test PROPERTIES SKIP_RETURN_CODE ${skip_code})
