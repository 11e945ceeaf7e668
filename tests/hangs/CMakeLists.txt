# Cases that call `launch_ranks` are linked once with thread ranks and once with MPI.
shardstep_add_test_library(shardstep_test_on_threads OBJECT
  SOURCES on_threads.cpp LIBRARIES shardstep_test_contract)
shardstep_add_test_library(shardstep_test_hangs OBJECT
  SOURCES disagreement_test.cpp fault_injection_test.cpp sharing_test.cpp
  LIBRARIES shardstep_test_contract shardstep_test_zero)
shardstep_add_test(hang_test LIBRARIES shardstep_test_hangs shardstep_test_on_threads)

add_executable(faulty_job faulty_job.cpp)
target_link_libraries(faulty_job PRIVATE shardstep_test_zero shardstep_warnings)
set(jobs ${CMAKE_CURRENT_SOURCE_DIR}/jobs.sh)
add_test(NAME hang_test.jobs COMMAND bash ${jobs} threads ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set_tests_properties(hang_test.jobs PROPERTIES TIMEOUT 600)

if(NOT TARGET shardstep::mpi)
  shardstep_skip_test(mpi_test "it needs MPI")
  return()
endif()
target_link_libraries(faulty_job PRIVATE shardstep_mpi_ranks)
target_compile_definitions(faulty_job PRIVATE SHARDSTEP_TEST_MPI)
shardstep_add_test_library(shardstep_test_on_mpi OBJECT
  SOURCES on_mpi.cpp LIBRARIES shardstep_test_contract shardstep_mpi_ranks)
shardstep_add_test_library(shardstep_test_mpi_cases OBJECT
  SOURCES mpi_hosts_test.cpp mpi_test.cpp mpi_traffic_test.cpp
  LIBRARIES shardstep_test_group_job shardstep_mpi_ranks)
add_executable(mpi_test)
target_link_libraries(mpi_test
  PRIVATE shardstep_test_mpi_cases shardstep_test_hangs shardstep_test_on_mpi)

if(NOT mpi_local)
  shardstep_skip_test(mpi_test "it is started through the mpirun of Open MPI or MPICH")
  return()
endif()
foreach(transport shm tcp)
  # Catch2 3 would shuffle the cases differently in each process.
  add_test(NAME mpi_test.${transport}
    COMMAND ${mpi_local} ${transport} 3 $<TARGET_FILE:mpi_test>
            --order decl)
  add_test(NAME mpi_test.jobs.${transport}
    COMMAND bash ${jobs} ${transport} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  # These mostly wait for timeouts, so they start first. Open MPI frees little of what it allocates.
  set_tests_properties(mpi_test.${transport} mpi_test.jobs.${transport} PROPERTIES
    COST 100 TIMEOUT 600 ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
endforeach()

add_test(NAME mpi_test.hosts COMMAND ${mpi_local} shm 4 $<TARGET_FILE:mpi_test> [hosts] --order decl)
add_test(NAME mpi_test.network
  COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/network.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set_tests_properties(mpi_test.hosts mpi_test.network PROPERTIES
  COST 50 TIMEOUT 600 ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
