# A program with every built-in kernel, all at the optimisation flag LEVEL, to run on emulated CPUs.
cmake_minimum_required(VERSION 3.24)
project(dispatch LANGUAGES CXX)

add_subdirectory(../../.. shardstep)

add_executable(dispatch dispatch.cpp)
target_compile_options(dispatch PRIVATE ${LEVEL})
shardstep_add_kernels(dispatch KERNELS_ONLY RULES adamw lion COMPILE_OPTIONS ${LEVEL})

# Executes one AVX2 instruction unasked, to show that the emulator does refuse it.
add_executable(unguarded_avx2 unguarded_avx2.cpp)
