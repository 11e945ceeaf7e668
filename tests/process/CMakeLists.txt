# These fork, and change their child's limits, so they are a program of their own.
shardstep_add_test(process_test SOURCES fork_test.cpp limits_test.cpp
  LIBRARIES shardstep_test_io)
