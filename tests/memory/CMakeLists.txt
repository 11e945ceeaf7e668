# A program of its own, because it replaces operator new, which TSan's runtime also defines.
shardstep_add_test(memory_test
  SOURCES allocation_test.cpp buffer_test.cpp shares_test.cpp LIBRARIES shardstep_test_zero)
