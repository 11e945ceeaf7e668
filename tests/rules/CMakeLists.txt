# pytorch_test.cpp and rule_runs_test.cpp run on every ISA, so they are part of isa_test, in ../cpu.
shardstep_add_test(rules_test
  SOURCES numerics_test.cpp hyperparameters_test.cpp LIBRARIES shardstep_test_calls)
