# storage_bits_test.cpp is part of isa_test, which also runs under emulators.
add_library(shardstep_test_stored STATIC stored.cpp)
target_include_directories(shardstep_test_stored PUBLIC ..)
target_link_libraries(shardstep_test_stored PUBLIC shardstep_step_kernels PRIVATE shardstep_warnings)
shardstep_add_kernels(shardstep_test_stored KERNELS_ONLY
  RULES adamw PRECISIONS test::fp16_alone test::master_with_blocks HEADERS mixes.hpp)

shardstep_add_test(storage_test SOURCES rounding_test.cpp states_test.cpp sharded_test.cpp
  LIBRARIES shardstep_test_stored shardstep_test_io)
target_compile_definitions(storage_test PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
