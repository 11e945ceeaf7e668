# What the compiler tells a user. These tests run it on files that no target builds.

function(add_compiler_test name compiler script)
  add_test(NAME misuse.${name} COMMAND ${CMAKE_COMMAND} "-DCOMPILER=${compiler}"
    "-DINCLUDE=${PROJECT_SOURCE_DIR}/include" ${ARGN} -P "${CMAKE_CURRENT_SOURCE_DIR}/${script}")
  if(NOT compiler)
    set_tests_properties(misuse.${name} PROPERTIES DISABLED ON)
  endif()
endfunction()

# The build's compiler, and the other kind if it is installed. CTest lists it as not run otherwise.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(gcc "${CMAKE_CXX_COMPILER}")
  find_program(clang NAMES clang++-19 clang++ NO_CACHE)
else()
  set(clang "${CMAKE_CXX_COMPILER}")
  find_program(gcc NAMES g++ NO_CACHE)
endif()

foreach(kind gcc clang)
  foreach(mistakes step list rule)
    add_compiler_test(${mistakes}.${kind} "${${kind}}" expect_errors.cmake
      "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/${mistakes}_mistakes.cpp")
  endforeach()
  # An AArch64 build always has NEON.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    add_compiler_test(scalar_notice.${kind} "${${kind}}" expect_scalar_notice.cmake)
  endif()
endforeach()
