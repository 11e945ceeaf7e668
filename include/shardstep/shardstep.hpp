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
#include <shardstep/zero/containers.hpp>
#include <shardstep/zero/fit.hpp>
#include <shardstep/zero/frozen_model.hpp>
#include <shardstep/zero/plan.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>
