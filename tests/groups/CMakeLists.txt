# The loop knows no device, so the GPU's tests run it too.
shardstep_add_test_library(shardstep_test_group_job STATIC SOURCES group_job.cpp
  LIBRARIES shardstep_test_zero shardstep_test_muon)

shardstep_add_test(group_test
  SOURCES bits_test.cpp caller_buffers_test.cpp checkpoints_test.cpp ema_test.cpp
          interface_test.cpp pytorch_test.cpp
  LIBRARIES shardstep_test_group_job)
target_compile_definitions(group_test PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
