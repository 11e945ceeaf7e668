#include "cuda/zero_bits.hpp"

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/floats.hpp"

namespace test::gpu {
namespace {

constexpr std::array<std::pair<int, offload>, 8> placements{{{0, offload::none},
                                                             {1, offload::none},
                                                             {2, offload::none},
                                                             {3, offload::none},
                                                             {1, offload::states},
                                                             {2, offload::states},
                                                             {3, offload::states},
                                                             {3, offload::weights}}};

}  // namespace

job eventful(job run) {
  run.gradient = [plain = run](const site& at) {
    const bool overflows = at.iteration == 1 && at.rank == plain.ranks - 1 && at.index == 1300;
    return overflows ? infinity : plain.gradient_at(at);
  };
  run.omits = [](int iteration, int /*batch*/, ss::unit_id id) {
    return iteration == 2 && ss::index_of(id) == 3;
  };
  run.lr = [](int iteration) { return 0.01 / (1 + iteration); };
  return run;
}

job accumulating(job run) {
  run.how.options.max_micro_batches = 2;
  run.micro_batches = {2, 1, 1};
  run.grad_scale = 0.5;
  return run;
}

void check_bits(const job& run, const launcher& launch) {
  CAPTURE(name_of(run), run.how.options.offload.states, run.how.options.offload.weights);
  const outcome expected = train(run);
  REQUIRE(expected.step_count == 2);
  REQUIRE(expected.reports[0].clip_factor < 1.0);
  on_gpu_every_way(
      [&] { CHECK(difference_in_training(run, expected, &trainer::finish, launch) == none); });
}

void check_stages(int ranks, const launcher& launch) {
  // Two ranks take every placement, and other numbers half. Some of each accumulate.
  for (int k = 0; k < std::ssize(placements); ++k) {
    const auto [stage, what] = placements.at(static_cast<std::size_t>(k));
    const job run = eventful(job_at(stage, ranks, what));
    if (ranks == 2 || (k + ranks / 2) % 2 == 1) {
      check_bits((k / 2 + k + ranks) % 2 == 0 ? run : accumulating(run), launch);
    }
  }
}

void check_native_pairs(const launcher& launch) {
  job run = eventful(job_at(3, 2, offload::none, ss::precision_id::fp32));
  run.how.options.reduction = ss::reduction_method::native;
  for (const int replicas : {1, 2}) {
    run.how.options.replicas = replicas;
    check_bits(run, launch);
  }
}

}  // namespace test::gpu
