#pragma once

// The CPU steps of every `any_rule` and precision, which `shardstep_add_kernels` compiles once
// if it has all their kernels.

#include <shardstep/zero/any_optimizer.hpp>

namespace shardstep::detail {
template std::unique_ptr<engine> make_any_engine(layout&&, std::span<const any_rule>, precision_id,
                                                 zero_stage, communicator_ref, const zero_options&,
                                                 const cpu<>&);
}  // namespace shardstep::detail
