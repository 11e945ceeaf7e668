#include "cuda/groups.hpp"

#include <cstddef>
#include <variant>

#include <shardstep/muon.cuh>

#include "cuda/gpu.hpp"

namespace test::groups {

results run_rank_on_gpu(const group_job& run, ss::communicator_ref ranks, const script& steps) {
  const stream queue;
  const rank_options own(run, allocate_on_device);
  const auto run_with = [&]<class Rule, class Precision>(const Rule& rules, Precision /*policy*/) {
    ss::sharded_optimizer<Rule, Precision, ss::zero_stage, ss::cuda> optimizer(
        run.model, rules, ss::zero_stage{run.stage}, ranks, own.options, ss::cuda{.stream = queue});
    const auto copy = [&](void* to, const void* from, std::size_t bytes) {
      copy_now(queue, to, from, bytes);
    };
    rank_loop loop(run, own, engine_of(optimizer), ranks.rank(), copy);
    return steps(loop);
  };
  if (run.rules.size() == 1) {
    return run_with(std::get<ss::lamb>(run.rules[0]), ss::precision::mixed_bf16{});
  }
  const ss::rule_groups mixed{std::get<0>(run.rules[0]), std::get<1>(run.rules[1]),
                              std::get<2>(run.rules[2]), std::get<3>(run.rules[3]),
                              std::get<4>(run.rules[4])};
  return run.precision == ss::precision_id::compact ? run_with(mixed, ss::precision::compact{})
                                                    : run_with(mixed, ss::precision::mixed_bf16{});
}

}  // namespace test::groups
