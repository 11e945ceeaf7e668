if(TARGET shardstep::eigen)
  shardstep_add_test(eigen_test SOURCES eigen_test.cpp LIBRARIES shardstep::eigen shardstep_kernels)
  set(eigen_headers "$<TARGET_PROPERTY:shardstep::eigen,INTERFACE_INCLUDE_DIRECTORIES>")
  add_test(NAME misuse.eigen COMMAND ${CMAKE_COMMAND} "-DCOMPILER=${CMAKE_CXX_COMPILER}"
    "-DINCLUDE=${PROJECT_SOURCE_DIR}/include" "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/eigen_mistakes.cpp"
    -P "${PROJECT_SOURCE_DIR}/tests/misuse/expect_errors.cmake")
  set_tests_properties(misuse.eigen PROPERTIES ENVIRONMENT "CPATH=$<JOIN:${eigen_headers},:>")
else()
  shardstep_skip_test(eigen_test "SHARDSTEP_EIGEN and SHARDSTEP_BUILD_EXAMPLES are off")
endif()

if(TARGET shardstep::torch)
  shardstep_add_test(libtorch_test OWN_FLAGS LIBRARIES shardstep::io SOURCES
    libtorch_archive_test.cpp libtorch_steps_test.cpp libtorch_zero_test.cpp libtorch_zero_misuse_test.cpp)
  shardstep_use_libtorch(libtorch_test)
else()
  shardstep_skip_test(libtorch_test "SHARDSTEP_TORCH is off")
endif()

if(TARGET libtorch_zero_after AND mpi_local)
  add_test(NAME example_libtorch_zero COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/libtorch_example.sh
           $<TARGET_FILE:libtorch_zero_before> $<TARGET_FILE:libtorch_zero_after>)
else()
  shardstep_skip_test(example_libtorch_zero "it needs SHARDSTEP_TORCH, the examples and MPI")
endif()
