# Runs the manual's snippets that no example has. scripts/check_docs.py keeps the manual equal to them.
shardstep_add_test(docs_test SOURCES frozen.cpp groups.cpp steps.cpp zero.cpp
  LIBRARIES shardstep_kernels shardstep::io shardstep::muon)

if(CMAKE_C_COMPILER_LOADED)
  add_executable(docs_c c.c)
  target_link_libraries(docs_c PRIVATE shardstep::c shardstep_warnings)
  add_test(NAME docs_test.c COMMAND docs_c)
else()
  shardstep_skip_test(docs_test.c "it needs a C compiler")
endif()

if(TARGET shardstep_cuda_stand_in AND SHARDSTEP_NCCL_HEADERS)
  target_sources(docs_test PRIVATE cuda.cpp)
  target_link_libraries(docs_test PRIVATE shardstep_test_on_stand_in)
else()
  shardstep_skip_test(docs_test.cuda "it needs the CUDA and NCCL headers and a native Linux build")
endif()

if(mpi_local)
  add_executable(docs_mpi mpi.cpp)
  target_link_libraries(docs_mpi PRIVATE shardstep_kernels shardstep_mpi_ranks shardstep_warnings)
  add_test(NAME docs_test.mpi COMMAND ${mpi_local} shm 3 $<TARGET_FILE:docs_mpi>)
  # Open MPI frees little of what it allocates.
  set_tests_properties(docs_test.mpi PROPERTIES TIMEOUT 600 ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
else()
  shardstep_skip_test(docs_test.mpi "it needs Open MPI or MPICH")
endif()
