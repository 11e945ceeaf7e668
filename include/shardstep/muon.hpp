#pragma once

// Muon on the CPU, with ZeRO or on the caller's own buffers. It needs Eigen; link shardstep::muon.

#include <shardstep/muon/detail/cpu_orthogonalizer.hpp>
#include <shardstep/muon/step.hpp>
#include <shardstep/shardstep.hpp>
