# The contract of a communicator, for any transport's test to link.
add_library(shardstep_test_contract STATIC contract.cpp)
target_include_directories(shardstep_test_contract PUBLIC ..)
target_link_libraries(shardstep_test_contract
  PUBLIC shardstep::shardstep PRIVATE shardstep_test_support)

shardstep_add_test(comm_test SOURCES transports_test.cpp LIBRARIES shardstep_test_contract)
