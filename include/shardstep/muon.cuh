#pragma once

// All of <shardstep/cuda.cuh>, with Muon on the GPU and, for offload, on the CPU. It needs cuBLAS
// and Eigen; link shardstep::muon_cuda.

#include <shardstep/cuda.cuh>
#include <shardstep/muon.hpp>
#include <shardstep/muon/detail/cuda_orthogonalizer.cuh>
