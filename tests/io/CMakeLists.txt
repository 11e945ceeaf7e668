shardstep_add_test_library(shardstep_test_io STATIC
  SOURCES calls.cpp LIBRARIES shardstep_test_zero shardstep::io)
shardstep_add_test_library(shardstep_test_checkpoints OBJECT
  SOURCES checkpoints_test.cpp shared_failure_test.cpp
  LIBRARIES shardstep_test_io shardstep_test_contract)
target_compile_definitions(shardstep_test_checkpoints
  PUBLIC FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
set(cases shardstep_test_checkpoints shardstep_test_disk)

shardstep_add_test(io_test
  SOURCES bad_files_test.cpp folder_test.cpp killed_test.cpp loading_test.cpp ranges_test.cpp
          settings_test.cpp two_hosts_test.cpp weights_test.cpp
  LIBRARIES ${cases} shardstep_test_on_threads)

shardstep_add_test(finetuning_test
  SOURCES background_test.cpp changes_test.cpp frozen_test.cpp subsets_test.cpp
  LIBRARIES shardstep_test_io shardstep_test_disk)
target_compile_definitions(finetuning_test PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")

add_executable(dying_job dying_job.cpp)
target_link_libraries(dying_job PRIVATE shardstep_test_io shardstep_warnings)
target_link_options(dying_job
  PRIVATE LINKER:--wrap=pwrite,--wrap=fsync,--wrap=mkdir,--wrap=rename,--wrap=unlink,--wrap=rmdir)
add_dependencies(io_test dying_job)
list(JOIN CMAKE_CROSSCOMPILING_EMULATOR " " emulator)
target_compile_definitions(io_test PRIVATE
  DYING_JOB="${emulator} '$<TARGET_FILE:dying_job>'" MPI_LOCAL="${mpi_local}")

if(mpi_local)
  target_link_libraries(dying_job PRIVATE shardstep_mpi_ranks)
  target_compile_definitions(dying_job PRIVATE SHARDSTEP_TEST_MPI)
  add_executable(io_mpi_test)
  target_link_libraries(io_mpi_test PRIVATE ${cases} shardstep_test_on_mpi)
  add_test(NAME io_mpi_test COMMAND ${mpi_local} shm 5 $<TARGET_FILE:io_mpi_test> --order decl)
  set_tests_properties(io_mpi_test PROPERTIES TIMEOUT 600 ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
else()
  shardstep_skip_test(io_mpi_test "it needs Open MPI or MPICH")
endif()

# What interchange.py and importing.py drive; and libFuzzer's target, for clang-tidy. CI's stages
# build them.
add_executable(interchange EXCLUDE_FROM_ALL interchange.cpp)
target_link_libraries(interchange PRIVATE shardstep_test_io shardstep_warnings)
add_executable(resume_imported EXCLUDE_FROM_ALL resume_imported.cpp)
target_link_libraries(resume_imported PRIVATE shardstep_kernels shardstep::io shardstep_warnings)
add_library(fuzz_readers OBJECT EXCLUDE_FROM_ALL fuzz_readers.cpp)
target_link_libraries(fuzz_readers PRIVATE shardstep_kernels shardstep::io shardstep_warnings)
