shardstep_add_test(config_test
  SOURCES batch_test.cpp keys_test.cpp notes_test.cpp schedule_keys_test.cpp syntax_test.cpp
          training_test.cpp zero_keys_test.cpp
  LIBRARIES shardstep_kernels)
# Assertions take long to optimise, and the work is done in the kernels.
target_compile_options(config_test PRIVATE -O0)

# libFuzzer's target, for clang-tidy. CI has a stage for it.
add_library(fuzz_config OBJECT EXCLUDE_FROM_ALL fuzz_config.cpp)
target_link_libraries(fuzz_config PRIVATE shardstep::shardstep shardstep_warnings)
