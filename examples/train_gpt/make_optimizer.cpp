#include "make_optimizer.hpp"

#include <shardstep/muon.hpp>

namespace train_gpt {

shardstep::any_optimizer<> make_optimizer(const shardstep::layout& layout, const recipe& chosen,
                                          shardstep::communicator_ref ranks,
                                          const shardstep::cpu<>& device) {
  return {layout, chosen.rules, chosen.precision, chosen.stage, ranks, chosen.options, device};
}

}  // namespace train_gpt
