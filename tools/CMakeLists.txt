# Flag parsing, which the examples share. Optimising CLI11 would only slow the build.
shardstep_require(CLI11)
add_library(shardstep_flags STATIC flags/flags.cpp)
target_compile_features(shardstep_flags PUBLIC cxx_std_20)
target_include_directories(shardstep_flags PUBLIC flags PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(shardstep_flags PRIVATE CLI11::CLI11 shardstep_warnings)
target_compile_options(shardstep_flags PRIVATE -O0)

# It does not link CUDA, so it runs anywhere, and looks for a GPU when it starts.
add_executable(shardstep-plan
  plan/gpus.cpp plan/main.cpp plan/question.cpp plan/report.cpp plan/settings.cpp)
target_link_libraries(shardstep-plan
  PRIVATE shardstep_flags shardstep_kernels shardstep_warnings ${CMAKE_DL_LIBS})
set_target_properties(shardstep-plan PROPERTIES UNITY_BUILD ON)
target_compile_options(shardstep-plan PRIVATE -O0)  # The arithmetic is in the library.
