shardstep_add_test(training_test
  SOURCES scaling_test.cpp schedules_test.cpp LIBRARIES shardstep::shardstep)
# Assertions take long to optimise, and nothing here computes.
target_compile_options(training_test PRIVATE -O0)
