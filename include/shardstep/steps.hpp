#pragma once

// Optimizer steps on the caller's own buffers, without ZeRO.

#include <shardstep/core/error.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/cpu/backend.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/memory/buffer.hpp>
#include <shardstep/rules/adagrad.hpp>
#include <shardstep/rules/adam.hpp>
#include <shardstep/rules/lamb.hpp>
#include <shardstep/rules/lion.hpp>
#include <shardstep/rules/sgd.hpp>
#include <shardstep/steps/convert.hpp>
#include <shardstep/steps/norm.hpp>
#include <shardstep/steps/sparse_step.hpp>
#include <shardstep/steps/step.hpp>
#include <shardstep/steps/tensor_list.hpp>
#include <shardstep/storage/precision_id.hpp>
#include <shardstep/training/clipping.hpp>
