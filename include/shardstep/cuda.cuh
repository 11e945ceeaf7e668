#pragma once

// All of <shardstep/shardstep.hpp>, with the CUDA device and CPU offload. Link shardstep::cuda.

#include <shardstep/cuda/backend.cuh>
#include <shardstep/cuda/device.cuh>
#include <shardstep/cuda/step_state.cuh>
#include <shardstep/cuda/tensor_list.cuh>
#include <shardstep/shardstep.hpp>
#include <shardstep/zero/detail/device/cuda_queue.cuh>
