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
# This leaves out the try block around each assertion. An exception still fails its test.
target_compile_definitions(shardstep_test_support PUBLIC CATCH_CONFIG_FAST_COMPILE)

# Catch2 and the library, parsed once for all targets that keep these flags.
add_library(shardstep_test_headers OBJECT EXCLUDE_FROM_ALL support/precompiled.cpp)
target_link_libraries(shardstep_test_headers PUBLIC shardstep_test_support shardstep_kernels)
target_precompile_headers(shardstep_test_headers PRIVATE support/precompiled.hpp)

function(_shardstep_use_test_headers name)
  target_link_libraries(${name} PUBLIC shardstep_test_support shardstep_kernels)
  target_precompile_headers(${name} REUSE_FROM shardstep_test_headers)
endfunction()

# shardstep_add_test_library(<name> <STATIC|OBJECT> SOURCES <file>... [LIBRARIES <target>...])
# Cases or helpers that several programs share.
function(shardstep_add_test_library name type)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LIBRARIES")
  add_library(${name} ${type} ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_LIBRARIES})
  _shardstep_use_test_headers(${name})
endfunction()

# shardstep_add_test(<name> [OWN_FLAGS] SOURCES <file>... [LIBRARIES <target>...])
# A Catch2 program, build/bin/<name>, that CTest runs as one test. It gets the compiled library and
# the precompiled header, unless it has OWN_FLAGS.
function(shardstep_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "OWN_FLAGS" "" "SOURCES;LIBRARIES")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "shardstep_add_test: unknown argument ${arg_UNPARSED_ARGUMENTS}")
  endif()
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE shardstep_test_support ${arg_LIBRARIES})
  if(arg_SOURCES AND NOT arg_OWN_FLAGS)
    _shardstep_use_test_headers(${name})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# shardstep_skip_test(<name> <reason>): a test that cannot be built here, and says so.
function(shardstep_skip_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "${name}: skipped, ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

# How tests start MPI; empty unless it is Open MPI or MPICH.
set(mpi_local "")
if(TARGET shardstep::mpi)
  execute_process(COMMAND mpirun --version OUTPUT_VARIABLE launcher ERROR_QUIET)
  if(launcher MATCHES "Open MPI|HYDRA")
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
