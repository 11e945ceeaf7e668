# Eigen chooses its instructions at compile time, and the model runs at half the speed with
# x86-64's baseline SSE2. So the model gets AVX2 where the build machine runs it, and main() refuses
# a CPU that does not. The optimizer's kernels are chosen at run time either way.
if(NOT CMAKE_CROSSCOMPILING)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs(
    [[int main() { return !(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")); }]]
    TRAIN_GPT_HOST_RUNS_AVX2)
endif()
option(TRAIN_GPT_AVX2 "Build train_gpt's model and Muon for CPUs with AVX2 and FMA"
       ${TRAIN_GPT_HOST_RUNS_AVX2})

# What needs neither shardstep nor Eigen; the tests link it too.
add_library(
  train_gpt_parts STATIC
  console.cpp
  corpus.cpp
  model/architecture.cpp
  run_log.cpp
  sampling.cpp
  settings.cpp
  stop_signals.cpp
  token_sequence.cpp)
target_compile_features(train_gpt_parts PUBLIC cxx_std_20)
target_include_directories(train_gpt_parts PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(train_gpt_parts PUBLIC shardstep_flags PRIVATE shardstep_warnings)

# A target of its own, so that it gets neither OpenMP nor anything else of the optimizer's.
add_library(train_gpt_model STATIC model/gpt.cpp)
target_compile_definitions(train_gpt_model PRIVATE EIGEN_DONT_PARALLELIZE)
target_link_libraries(train_gpt_model PRIVATE train_gpt_parts Eigen3::Eigen shardstep_warnings)
target_compile_options(train_gpt_model PRIVATE $<$<CONFIG:None>:-O1>)  # Eigen crawls at -O0.

# Muon uses Eigen too, but with other flags than the model. Its copy gets another namespace, so that
# the linker cannot take one's functions for the other's.
add_library(train_gpt_optimizer STATIC make_optimizer.cpp)
target_compile_definitions(train_gpt_optimizer PRIVATE Eigen=MuonEigen)
target_link_libraries(train_gpt_optimizer PRIVATE train_gpt_parts shardstep::muon shardstep_kernels
                                                  shardstep_warnings)
target_compile_options(train_gpt_optimizer PRIVATE $<$<CONFIG:Release>:-O2> $<$<CONFIG:None>:-O1>)

add_executable(train_gpt checkpoints.cpp launch.cpp main.cpp model_folder.cpp recipe.cpp
                         sharded_gpt.cpp trainer.cpp)
target_compile_definitions(
  train_gpt PRIVATE TRAIN_GPT_HEADERS="${shardstep_SOURCE_DIR}/include/shardstep")
target_link_libraries(train_gpt PRIVATE train_gpt_model train_gpt_optimizer train_gpt_parts
                                        shardstep::io shardstep_kernels shardstep_warnings)
# The time goes into the model and the kernels, so optimising the rest would only slow the build.
target_compile_options(train_gpt PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(train_gpt train_gpt_parts PROPERTIES UNITY_BUILD ON)

if(TARGET shardstep::mpi)
  target_link_libraries(train_gpt PRIVATE shardstep_mpi_ranks)
  target_compile_definitions(train_gpt PRIVATE TRAIN_GPT_MPI)
endif()

if(TRAIN_GPT_AVX2)
  target_compile_options(train_gpt_model PRIVATE -mavx2 -mfma)
  target_compile_options(train_gpt_optimizer PRIVATE -mavx2 -mfma -ffp-contract=off)
  target_compile_definitions(train_gpt PRIVATE TRAIN_GPT_AVX2)
endif()
