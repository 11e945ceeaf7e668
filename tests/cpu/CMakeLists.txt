include(../support/hidden_test.cmake)

# Every case that exercises ISA code, light enough for an emulator: no files, no child processes.
add_library(shardstep_test_isa OBJECT
  update_bits_test.cpp norm_bits_test.cpp conversion_test.cpp page_edge_test.cpp
  ../rules/pytorch_test.cpp ../rules/rule_runs_test.cpp ../storage/storage_bits_test.cpp)
target_link_libraries(shardstep_test_isa
  PUBLIC shardstep_test_calls shardstep_test_stored shardstep_test_support)
target_compile_options(shardstep_test_isa PRIVATE -O1)
shardstep_add_test(isa_test LIBRARIES shardstep_test_isa)

# The same cases for an emulated machine, which has no libraries.
add_executable(static_isa_test EXCLUDE_FROM_ALL $<TARGET_OBJECTS:shardstep_test_isa>)
target_link_options(static_isa_test PRIVATE -static ${OpenMP_CXX_FLAGS})
foreach(library test_calls test_stored test_reference test_support step_kernels)
  target_link_libraries(static_isa_test PRIVATE $<TARGET_FILE:shardstep_${library}>)
  add_dependencies(static_isa_test shardstep_${library})
endforeach()

shardstep_add_test(cpu_test SOURCES device_test.cpp prefetch_tuner_test.cpp threads_test.cpp
  LIBRARIES shardstep_test_calls)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(absent_isa neon)
  set(plain_isas avx2 avx512)
  set(vector_flags -mavx2 -mfma)
  set(avx2_flags ${vector_flags})
  set(avx512_flags ${vector_flags} -mavx512f)
else()
  set(absent_isa avx2)
  set(plain_isas neon)
endif()

shardstep_add_hidden_test(cpu_test fresh)
shardstep_add_hidden_test(cpu_test automatic SHARDSTEP_ISA=)
shardstep_add_hidden_test(cpu_test scalar SHARDSTEP_ISA=Scalar)
shardstep_add_hidden_test(cpu_test unknown SHARDSTEP_ISA=sse9)
shardstep_add_hidden_test(cpu_test absent SHARDSTEP_ISA=${absent_isa})

# A program whose kernels come from a plain include, built with the given flags.
function(add_plain_test name source)
  shardstep_add_test(${name} OWN_FLAGS SOURCES ${source} LIBRARIES shardstep_test_reference)
  target_compile_options(${name} PRIVATE -O2 ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)  # from support/require_cpu.hpp
endfunction()

foreach(isa IN LISTS plain_isas)
  add_plain_test(plain_${isa}_test plain_include_test.cpp ${${isa}_flags} -ffp-contract=fast)
endforeach()
add_plain_test(fast_math_test fast_math_test.cpp ${vector_flags} -ffast-math)
target_link_options(fast_math_test PRIVATE -ffast-math)

# Its one case is hidden, and CTest lists it as not run. It is built on request, and by CI.
add_plain_test(huge_test huge_test.cpp ${vector_flags})
set_tests_properties(huge_test PROPERTIES DISABLED ON)
set_target_properties(huge_test PROPERTIES EXCLUDE_FROM_ALL ON)
