# The contract of a communicator, for any transport's test to link.
shardstep_add_test_library(shardstep_test_contract STATIC SOURCES contract.cpp)

add_library(shardstep_test_hidden SHARED hidden_library.cpp)
target_link_libraries(shardstep_test_hidden PRIVATE shardstep::shardstep shardstep_warnings)

shardstep_add_test(comm_test SOURCES agreed_order_test.cpp transports_test.cpp
                   LIBRARIES shardstep_test_contract shardstep_test_hidden)
set_target_properties(shardstep_test_hidden comm_test PROPERTIES CXX_VISIBILITY_PRESET hidden)
