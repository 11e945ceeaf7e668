find_program(SHARDSTEP_PYTHON python3)
if(TARGET finetune AND mpi_local AND SHARDSTEP_PYTHON)
  add_test(NAME example_libtorch_finetune
           COMMAND ${SHARDSTEP_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/finetune_test.py)
  set_tests_properties(example_libtorch_finetune PROPERTIES
    ENVIRONMENT FINETUNE=$<TARGET_FILE:finetune> TIMEOUT 600)
else()
  shardstep_skip_test(example_libtorch_finetune "it needs SHARDSTEP_TORCH, the examples, MPI and Python")
endif()
