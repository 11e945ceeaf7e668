#pragma once

#include "cuda/trainer.hpp"

namespace test::gpu {

/// The last rank overflows in the second iteration, and the third leaves a unit out.
job eventful(job run);
job accumulating(job run);

/// An `eventful` job has the bits of the CPU's optimizer.
void check_bits(const job& run, const launcher& launch = on_threads);

/// Every stage and offload, with accumulation and overflows, has the bits of the CPU's optimizer.
void check_stages(int ranks, const launcher& launch);

/// So does the native reduction, on two ranks and on two replicas of one.
void check_native_pairs(const launcher& launch);

}  // namespace test::gpu
