shardstep_add_test(training_test
  SOURCES scaling_test.cpp schedules_test.cpp LIBRARIES shardstep::shardstep)
