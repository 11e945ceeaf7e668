include(../support/hidden_test.cmake)

# The loop knows no device, so the GPU's tests run it too.
shardstep_add_test_library(shardstep_test_c_job STATIC SOURCES job.cpp LIBRARIES shardstep::c)

shardstep_add_test(c_test SOURCES errors_test.cpp steps_test.cpp zero_test.cpp
  LIBRARIES shardstep_test_c_job shardstep_muon_products)
if(SHARDSTEP_TARGETS_X86_64)
  shardstep_add_hidden_test(c_test absent SHARDSTEP_ISA=neon)
endif()

if(NOT mpi_local)
  shardstep_skip_test(c_test.mpi "it needs Open MPI or MPICH")
  shardstep_skip_test(c_test.example "it needs Open MPI or MPICH")
  return()
endif()
target_link_libraries(c_test PRIVATE shardstep::c_mpi)
add_test(NAME c_test.mpi COMMAND ${mpi_local} shm 3 $<TARGET_FILE:c_test> [mpi])
if(TARGET c_trainer_after)
  add_test(NAME c_test.example
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/example.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
else()
  shardstep_skip_test(c_test.example "it needs SHARDSTEP_BUILD_EXAMPLES and a C compiler")
endif()
# Open MPI frees little of what it allocates.
set_tests_properties(c_test.mpi c_test.example PROPERTIES
  TIMEOUT 600 ENVIRONMENT ASAN_OPTIONS=detect_leaks=0 FAIL_REGULAR_EXPRESSION "No tests ran")
