# Every optimizer instantiated once, a training loop, and its reference.
add_library(shardstep_test_zero STATIC job.cpp optimizer.cpp trainer.cpp unsharded.cpp)
target_include_directories(shardstep_test_zero PUBLIC ..)
target_link_libraries(shardstep_test_zero PUBLIC shardstep_kernels PRIVATE shardstep_warnings)
target_compile_options(shardstep_test_zero PRIVATE -O1)

shardstep_add_test(zero_test
  SOURCES agreement_test.cpp containers_test.cpp groups_test.cpp lifetime_test.cpp misuse_test.cpp
          numerics_test.cpp overlap_test.cpp partition_test.cpp replicas_test.cpp shapes_test.cpp
          stages_test.cpp
  LIBRARIES shardstep_test_zero)

# A program of its own, because it has kernels of its own.
shardstep_add_test(own_rule_test SOURCES own_rule_test.cpp LIBRARIES shardstep::io)
shardstep_add_kernels(own_rule_test KERNELS_ONLY RULES clamped_adam descent PRECISIONS fp32
  HEADERS ../../examples/own_rule/clamped_adam.hpp descent.hpp COMPILE_OPTIONS -O0)
