if(NOT TARGET train_gpt)
  message(STATUS "Skipping the tests of train_gpt, because SHARDSTEP_BUILD_EXAMPLES is off")
  return()
endif()

shardstep_require(Eigen3)
shardstep_add_test(train_gpt_model_test SOURCES model_test.cpp parts_test.cpp
                   LIBRARIES train_gpt_parts Eigen3::Eigen shardstep::shardstep)

shardstep_add_test(
  train_gpt_program_test SOURCES bad_input_test.cpp config_test.cpp pretrained_test.cpp program.cpp
                                 resume_test.cpp tiny_gpt2.cpp training_test.cpp)
add_dependencies(train_gpt_program_test train_gpt)
target_compile_features(train_gpt_program_test PRIVATE cxx_std_20)
list(JOIN CMAKE_CROSSCOMPILING_EMULATOR " " emulator)
target_compile_definitions(train_gpt_program_test
                           PRIVATE TRAIN_GPT_COMMAND="${emulator} '$<TARGET_FILE:train_gpt>'")
