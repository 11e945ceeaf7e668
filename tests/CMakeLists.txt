shardstep_require(Catch2)

# Parsing Catch2 and the library is most of a test file's cost, so each target is compiled as one
# file. Names in anonymous namespaces must therefore differ among a target's files.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# Assertions and templates take far longer to optimise than to run. The kernels are at -O2 whatever
# this says, and a target that does heavy work of its own asks for more.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

add_library(shardstep_test_support STATIC support/main.cpp)
target_include_directories(shardstep_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(shardstep_test_support PUBLIC Catch2::Catch2 shardstep_warnings)

# shardstep_add_test(<name> SOURCES <file>... [LIBRARIES <target>...])
# A Catch2 program, build/bin/<name>, that CTest runs as one test.
function(shardstep_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "shardstep_add_test: unknown argument ${arg_UNPARSED_ARGUMENTS}")
  endif()
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE shardstep_test_support ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# shardstep_skip_test(<name> <reason>): a test that cannot be built here, and says so.
function(shardstep_skip_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "${name}: skipped, ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

# How tests start MPI; empty unless it is Open MPI.
set(mpi_local "")
if(TARGET shardstep::mpi)
  execute_process(COMMAND mpirun --version OUTPUT_VARIABLE launcher ERROR_QUIET)
  if(launcher MATCHES "Open MPI")
    set(mpi_local ${PROJECT_SOURCE_DIR}/scripts/mpi-local)
  endif()
endif()

# The consumer projects are built from outside, by consumers/run.
file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
list(TRANSFORM folders REPLACE "/CMakeLists.txt$" "")
list(FILTER folders EXCLUDE REGEX "/consumers$")
foreach(folder IN LISTS folders)
  add_subdirectory("${folder}")
endforeach()
