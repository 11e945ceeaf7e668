# Compiles each header alone, and links those objects with one that includes them all. A header
# that lacks an include fails to compile, and a definition that lacks `inline` fails to link.
cmake_minimum_required(VERSION 3.24)
project(headers LANGUAGES CXX)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../../..")
if(NOT CMAKE_CROSSCOMPILING)
  set(SHARDSTEP_MPI ON CACHE BOOL "")
endif()
set(SHARDSTEP_EIGEN ON CACHE BOOL "")
set(SHARDSTEP_MUON ON CACHE BOOL "")
set(SHARDSTEP_IO ON CACHE BOOL "")
add_subdirectory("${root}" shardstep)
# The library's headers are what is under test, so their warnings count.
set_property(TARGET shardstep PROPERTY INTERFACE_SYSTEM_INCLUDE_DIRECTORIES "")
link_libraries(shardstep::eigen shardstep::io shardstep::muon)
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wshadow)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1048576>)  # As in our own build.

# Writes <name>.cpp, which includes each header twice to test its guard, and appends it to a list.
function(add_source list name)
  list(TRANSFORM ARGN REPLACE "^.+$" "#include <\\0>\n" OUTPUT_VARIABLE includes)
  string(JOIN "" text "// NOLINTBEGIN(readability-duplicate-include)\n" ${includes} ${includes}
                      "// NOLINTEND(readability-duplicate-include)\n")
  set(source "${PROJECT_BINARY_DIR}/sources/${name}.cpp")
  file(CONFIGURE OUTPUT "${source}" CONTENT "${text}" @ONLY)
  set(${list} ${${list}} "${source}" PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${root}/include" "${root}/include/*.hpp")
if(SHARDSTEP_MPI)
  link_libraries(shardstep::mpi)
else()
  list(FILTER headers EXCLUDE REGEX "/mpi[a-z_]*\\.hpp$")
endif()
# The libtorch stage of CI compiles these.
list(FILTER headers EXCLUDE REGEX "/libtorch[a-z_]*\\.hpp$")

# An ISA's header is empty without its flags, so these are compiled once more with all of them.
set(isa_headers ${headers})
list(FILTER isa_headers INCLUDE REGEX "/cpu/(avx2|avx512|neon|xsimd_ops|kernels)\\.hpp$")
foreach(header IN LISTS isa_headers)
  add_source(isa_sources isa/${header} ${header})
endforeach()
add_source(isa_sources isa/all ${headers})
add_library(isa_headers SHARED ${isa_sources})
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(isa_headers PRIVATE -mavx512f -mfma)  # Eigen insists on the second.
endif()

list(FILTER headers EXCLUDE REGEX "/cpu/xsimd_ops\\.hpp$")
foreach(header IN LISTS headers)
  add_source(sources ${header} ${header})
endforeach()
add_source(sources all ${headers})
add_library(headers SHARED ${sources})
