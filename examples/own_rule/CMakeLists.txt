add_executable(own_rule main.cpp)
shardstep_add_kernels(own_rule KERNELS_ONLY RULES clamped_adam PRECISIONS fp32 HEADERS clamped_adam.hpp)
target_link_libraries(own_rule PRIVATE shardstep_warnings)
# The kernels are optimised regardless.
target_compile_options(own_rule PRIVATE -O0)
if(SHARDSTEP_BUILD_TESTS)
  add_test(NAME example_own_rule COMMAND own_rule)
  set_tests_properties(example_own_rule PROPERTIES
    PASS_REGULAR_EXPRESSION "^reached -0\\.5, 0\\.25 and 0\\.5 on ")
endif()
