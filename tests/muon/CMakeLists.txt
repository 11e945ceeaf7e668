# The reference, which is too slow to run unoptimised.
add_library(shardstep_test_muon STATIC reference.cpp)
target_include_directories(shardstep_test_muon PUBLIC ..)
target_link_libraries(shardstep_test_muon PUBLIC shardstep_muon_products PRIVATE shardstep_warnings)
target_compile_options(shardstep_test_muon PRIVATE -O1)

# What every device must pass. A program that links it defines `test::step_muon`.
shardstep_add_test_library(shardstep_test_muon_cases OBJECT SOURCES cases.cpp)

shardstep_add_test(muon_test SOURCES cpu_test.cpp
  LIBRARIES shardstep_test_muon_cases shardstep_test_muon)

get_target_property(definitions shardstep::muon INTERFACE_COMPILE_DEFINITIONS)
if("SHARDSTEP_HAS_ONEDNN" IN_LIST definitions)
  add_test(NAME muon_test.onednn_fp32 COMMAND muon_test)
  set_tests_properties(muon_test.onednn_fp32 PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2)
else()
  shardstep_skip_test(muon_test.onednn "it needs oneDNN and OpenMP")
endif()

set(headers "$<TARGET_PROPERTY:shardstep::muon,INTERFACE_INCLUDE_DIRECTORIES>")
add_test(NAME misuse.muon COMMAND ${CMAKE_COMMAND} "-DCOMPILER=${CMAKE_CXX_COMPILER}"
  "-DINCLUDE=${PROJECT_SOURCE_DIR}/include" "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/mistakes.cpp"
  -P "${PROJECT_SOURCE_DIR}/tests/misuse/expect_errors.cmake")
set_tests_properties(misuse.muon PROPERTIES ENVIRONMENT "CPATH=$<JOIN:${headers},:>")
