// Groups give the same bits however they are sharded, and those of steps on the caller's buffers.

#include <cstddef>
#include <span>
#include <vector>

#include "groups/group_job.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::groups {
namespace {

void check_same(const results& expected, const std::vector<group_job>& runs) {
  for (const group_job& run : runs) {
    CAPTURE(name_of(run));
    CHECK(difference(on_cpu(run), expected) == none);
  }
}

TEST_CASE("groups have the same bits at every stage, with either exchange") {
  const group_job base;
  group_job copying = base;
  copying.options.share_memory = false;
  check_same(on_cpu(base),
             {at(base, 0, 2), at(base, 1, 4), at(base, 2, 2), at(base, 3, 4), at(base, 3, 1),
              at(copying, 0, 4), at(copying, 1, 2), at(copying, 2, 4), at(copying, 3, 2)});
}

TEST_CASE("and in files and replicas, in every precision") {
  const scratch_folder folder;
  for (std::size_t precision = 0; precision < ss::precision_names.size(); ++precision) {
    group_job base;
    base.precision = static_cast<ss::precision_id>(precision);
    base.options.max_micro_batches = precision % 2 == 0 ? 1 : 2;
    group_job replicated = at(base, static_cast<int>(precision % 4), 4);
    replicated.options.replicas = 2;
    check_same(on_cpu(base),
               {offloaded(at(base, 2, 1), ss::tier::disk, folder.path()),
                offloaded(at(base, 3, 2), ss::tier::disk, folder.path()), replicated});
  }
}

TEST_CASE("matrices that take several messages, and states with long gaps, do too") {
  const scratch_folder folder;
  group_job base{.model = {}, .iterations = 2};
  base.model.add_unit("all", {{.name = "first", .shape = {9000}, .group = 1},
                              {.name = "long", .shape = {2, 1'100'000 / 2}},
                              {.name = "last", .shape = {5000}, .group = 1}});
  base.rules.resize(2);
  base.options.ema_decay.reset();
  base.options.offload.file_chunk_size = 1U << 14U;
  check_same(on_cpu(base),
             {at(base, 0, 2), offloaded(at(base, 3, 2), ss::tier::disk, folder.path())});
}

TEST_CASE("LAMB across ranks has the norms of whole tensors") {
  group_job run = at({}, 3, 4);
  run.options.max_grad_norm = 0;
  const results sharded = on_cpu(run);
  for (const char* name : {"layerwise", "rare scale"}) {
    const ss::tensor_spec& spec = run.model.tensor(run.model.find_tensor(name));
    const std::size_t tensor = ss::index_of(run.model.find_tensor(name));
    std::vector<float> w(spec.size());
    std::vector<float> g(spec.size());
    std::vector<float> states(2 * spec.size());
    for (std::size_t i = 0; i < w.size(); ++i) {
      w[i] = first_weight(tensor, i);
    }
    ss::step_context context;
    for (int iteration = 0; iteration < run.iterations; ++iteration) {
      for (std::size_t i = 0; i < g.size(); ++i) {
        g[i] = mean_gradient(iteration, tensor, i);
      }
      auto layerwise = std::get<ss::lamb>(run.rules[2]);
      layerwise.lr *= (1 - (iteration / 16.0)) * spec.lr_factor;
      if (has_gradient(iteration, name)) {
        ++context.step;
        ss::step(ss::cpu<>{}, layerwise, context, std::span{w}, std::span<const float>{g},
                 std::span{states}.first(w.size()), std::span{states}.last(w.size()));
      }
    }
    CHECK(test::difference({sharded.weights[tensor], sharded.states[tensor]}, {w, states}) == none);
  }
}

TEST_CASE("each group holds only its own states") {
  ss::layout model;
  model.add_unit("embedding", {{.name = "wte", .shape = {4096, 64}, .group = 1}});
  model.add_unit("block", {{.name = "w", .shape = {1024, 1024}}});
  model.add_unit("head", {{.name = "out", .shape = {512, 1024}, .group = 2}});
  using fp32 = ss::precision::fp32;
  const std::vector groups{ss::parameter_bytes::of<ss::muon, fp32>(),
                           ss::parameter_bytes::of<ss::adamw, fp32>(),
                           ss::parameter_bytes::of<ss::sgd, fp32>()};
  for (const int ranks : {1, 4}) {
    const ss::job_shape job{groups[0], ss::zero_stage{3}, ranks, false, {}, false, groups};
    CHECK(ss::plan_memory(model, job).host.states * static_cast<std::size_t>(ranks) ==
          sizeof(float) * ((2 * 4096 * 64) + (1024 * 1024)));
  }
}

}  // namespace
}  // namespace test::groups
