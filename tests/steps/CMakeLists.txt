shardstep_add_test(steps_test
  SOURCES bad_buffers_test.cpp list_test.cpp allocation_test.cpp sgd_lamb_test.cpp sparse_test.cpp
  LIBRARIES shardstep_test_calls)
