#pragma once

// All of ZeRO that `shardstep_add_kernels` compiles once.

#include <shardstep/zero/detail/engine/engine.ipp>
#include <shardstep/zero/detail/geometry/fit.ipp>
#include <shardstep/zero/detail/geometry/partition.ipp>
#include <shardstep/zero/detail/geometry/plan.ipp>

SHARDSTEP_DETAIL_BODY void shardstep::detail::build_with_the_library_flags_of_the_kernels(
    const std::vector<std::string>& /*probe*/) {}

template shardstep::detail::device_ops shardstep::detail::make_cpu_ops(const cpu<>&);
