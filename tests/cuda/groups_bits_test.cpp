// Groups, unused tensors, the EMA and each tensor's norms on a GPU.

#include <cmath>
#include <cstddef>
#include <vector>

#include "cuda/groups.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::groups {
namespace {

std::vector<results> on_gpu_ranks(const group_job& run, const gpu::launcher& launch) {
  std::vector<results> all(static_cast<std::size_t>(run.ranks));
  launch(run.ranks, [&](ss::communicator_ref ranks) {
    all[static_cast<std::size_t>(ranks.rank())] = run_rank_on_gpu(run, ranks);
  });
  return all;
}

}  // namespace

results on_one_gpu(const group_job& run) {
  results seen;
  on_gpu([&] { seen = on_gpu_ranks(run, gpu::on_threads)[0]; });
  return seen;
}

void check_on_gpu(const group_job& run, const results& expected, const gpu::launcher& launch) {
  CAPTURE(name_of(run));
  on_gpu_every_way([&] {
    for (const results& its : on_gpu_ranks(run, launch)) {
      CHECK(difference(its, expected) == none);
    }
  });
}

namespace {

TEST_CASE("groups on a GPU have the CPU's bits, but for Muon's products") {
  const group_job run{.precision =
                          GENERATE(ss::precision_id::mixed_bf16, ss::precision_id::compact)};
  const results cpu = on_cpu(run);
  const results gpu = on_one_gpu(run);
  CHECK(test::difference(gpu.states, cpu.states) == none);
  CHECK(gpu.steps == cpu.steps);
  for (const ss::tensor_id tensor : run.model.tensors()) {
    const std::size_t t = ss::index_of(tensor);
    const bool is_muon = run.model.tensor(tensor).group == 0;
    CAPTURE(t);
    for (std::size_t i = 0; i < cpu.weights[t].size(); ++i) {
      REQUIRE(std::abs(gpu.weights[t][i] - cpu.weights[t][i]) <= (is_muon ? 2e-4F : 0.0F));
      REQUIRE(std::abs(gpu.ema[t][i] - cpu.ema[t][i]) <= (is_muon ? 2e-4F : 0.0F));
    }
    CHECK(gpu.norms.back()[1 + (2 * t)] == cpu.norms.back()[1 + (2 * t)]);
    CHECK((is_muon || gpu.norms.back()[2 + (2 * t)] == cpu.norms.back()[2 + (2 * t)]));
  }
}

TEST_CASE("and the same bits at every stage and offload") {
  const scratch_folder folder;
  const group_job base{
      .precision = GENERATE(ss::precision_id::mixed_bf16, ss::precision_id::compact),
      .iterations = 3};
  const results expected = on_one_gpu(base);
  for (const group_job& run :
       {at(base, 0, 2), at(base, 3, 2), offloaded(at(base, 1, 2), ss::tier::host),
        offloaded(at(base, 3, 2), ss::tier::host),
        offloaded(at(base, 2, 1), ss::tier::disk, folder.path()),
        offloaded(at(base, 3, 2), ss::tier::disk, folder.path())}) {
    check_on_gpu(run, expected);
  }
}

TEST_CASE("and in the caller's own device memory, and with poison") {
  const group_job base{.precision = ss::precision_id::mixed_bf16, .iterations = 2};
  const results expected = on_one_gpu(base);
  group_job poisoned = at(base, 3, 2);
  poisoned.options.poison_released = true;
  for (const group_job& run :
       {lent(at(base, 0, 2), lending::list), lent(at(base, 1, 2), lending::flat),
        lent(offloaded(at(base, 1, 2), ss::tier::host), lending::flat), poisoned}) {
    CAPTURE(run.lends);
    check_on_gpu(run, expected);
  }
}

TEST_CASE("LAMB's first pass reads gradients that went to the host early") {
  group_job base{
      .model = {}, .rules = {ss::lamb{.lr = 0.05}}, .precision = ss::precision_id::mixed_bf16};
  for (const char* name : {"first", "rare", "last"}) {
    base.model.add_unit(name, {{.name = name, .shape = {5000}}});
  }
  check_on_gpu(offloaded(at(base, 2, 2), ss::tier::host), on_cpu(base));
}

}  // namespace
}  // namespace test::groups
