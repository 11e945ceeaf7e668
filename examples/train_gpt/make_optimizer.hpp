// Builds the optimizer. Muon's matrix products stay behind this header.
#pragma once

#include <shardstep/shardstep.hpp>

#include "recipe.hpp"

namespace train_gpt {

shardstep::any_optimizer<> make_optimizer(const shardstep::layout& layout, const recipe& chosen,
                                          shardstep::communicator_ref ranks,
                                          const shardstep::cpu<>& device);

}  // namespace train_gpt
