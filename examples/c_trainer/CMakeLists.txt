if(NOT CMAKE_C_COMPILER_LOADED)
  message(STATUS "Skipping c_trainer, because the toolchain file sets no CMAKE_C_COMPILER")
  return()
endif()

add_library(c_trainer_model STATIC model.c)
target_link_libraries(c_trainer_model PUBLIC m shardstep_warnings)

add_executable(c_trainer_before before.c)
target_link_libraries(c_trainer_before PRIVATE c_trainer_model)

if(TARGET shardstep::c_mpi)
  add_executable(c_trainer_after after.c)
  target_link_libraries(c_trainer_after PRIVATE c_trainer_model shardstep::c_mpi)
endif()
