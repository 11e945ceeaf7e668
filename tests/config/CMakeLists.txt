shardstep_add_test(config_test
  SOURCES batch_test.cpp conflicts_test.cpp grouped_training_test.cpp groups_test.cpp keys_test.cpp
          notes_test.cpp schedule_keys_test.cpp syntax_test.cpp training_test.cpp
          zero_keys_test.cpp
  LIBRARIES shardstep::muon shardstep_kernels)

# libFuzzer's target, for clang-tidy. CI has a stage for it.
add_library(fuzz_config OBJECT EXCLUDE_FROM_ALL fuzz_config.cpp)
target_link_libraries(fuzz_config PRIVATE shardstep::shardstep shardstep_warnings)
