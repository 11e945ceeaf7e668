# The contract of a communicator, for any transport's test to link.
shardstep_add_test_library(shardstep_test_contract STATIC SOURCES contract.cpp)

shardstep_add_test(comm_test SOURCES transports_test.cpp LIBRARIES shardstep_test_contract)
