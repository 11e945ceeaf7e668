# Guarded buffers and reference arithmetic. No kernel is reachable from here.
add_library(shardstep_test_reference STATIC buffer.cpp reference.cpp tensor.cpp)
target_include_directories(shardstep_test_reference PUBLIC ..)
target_link_libraries(shardstep_test_reference PUBLIC shardstep::shardstep PRIVATE shardstep_warnings)
target_compile_options(shardstep_test_reference PRIVATE -O2 -ffp-contract=off)

# Every dispatched step behind run-time arguments, so that each is instantiated once.
add_library(shardstep_test_calls STATIC calls.cpp)
target_link_libraries(shardstep_test_calls
  PUBLIC shardstep_test_reference shardstep_step_kernels PRIVATE shardstep_warnings)
