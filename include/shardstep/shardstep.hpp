#pragma once

// Steps, ZeRO and the CPU device. For steps alone, <shardstep/steps.hpp> compiles faster.

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/comm/threads.hpp>
#include <shardstep/comm/with_overlap.hpp>
#include <shardstep/steps.hpp>
#include <shardstep/training/deepspeed_schedules.hpp>
#include <shardstep/training/loss_scaler.hpp>
#include <shardstep/training/warmup_schedule.hpp>
#include <shardstep/zero/any_optimizer.hpp>
#include <shardstep/zero/fit.hpp>
#include <shardstep/zero/gradient_shard.hpp>
#include <shardstep/zero/parameter_shard.hpp>
#include <shardstep/zero/plan.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>
#include <shardstep/zero/state_shard.hpp>
