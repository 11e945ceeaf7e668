// The stage, the threads, the buffers and the transport never change a result.

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "comm/mailbox.hpp"
#include "support/catch.hpp"
#include "zero/trainer.hpp"
#include "zero/unsharded.hpp"

namespace test {
namespace {

/// Enough elements for a step to use another thread.
#if defined(_OPENMP)
constexpr std::size_t work_for_a_thread = std::size_t{1} << 15U;
#else
constexpr std::size_t work_for_a_thread = std::size_t{1} << 18U;
#endif

/// Every stage follows the reference, has the same bits in both exchanges, and without accumulation
/// has those of stage 0.
void check_every_stage(job run) {
  const unsharded reference(run);
  outcome first;
  for (const int stage : all_stages) {
    run.how.stage = stage;
    CAPTURE(name_of(run));
    const outcome result = train(run);
    CHECK(reference.difference_of(result) == none);
    CHECK(difference(train(copying(run)), result) == none);
    if (stage == 0) {
      first = result;
    } else if (run.how.options.max_micro_batches == 1) {
      CHECK(difference(result, first) == none);
    }
  }
}

job random_job(unsigned seed) {
  std::mt19937 engine(seed);
  const auto below = [&](std::size_t limit) { return static_cast<int>(engine() % limit); };
  const auto one_of = [&](const auto& choices) { return choices[engine() % choices.size()]; };

  const int ranks = 1 + below(5);
  job run = job_at(0, ranks, one_of(all_precisions));
  run.how.rule = one_of(busy_rules);
  run.how.layout = {};
  for (int unit = 0; unit < 2 || run.how.layout.trainable_parameters() == 0 || below(2) == 0;
       ++unit) {
    std::vector<ss::tensor_spec> specs;
    const bool all_frozen = below(6) == 0;
    for (int count = below(4); count > 0; --count) {
      specs.push_back({.name = std::to_string(unit) + "." + std::to_string(count),
                       .shape = {one_of(std::array{0, 1, 3, 255, 256, 257, below(1400)})},
                       .lr_factor = 0.5 * below(4),
                       .decay_factor = 0.5 * below(4),
                       .frozen = all_frozen || below(4) == 0});
    }
    run.how.layout.add_unit(std::to_string(unit), specs);
  }

  ss::zero_options& options = run.how.options;
  options.max_micro_batches = one_of(std::array{1, 1, 2, 3});
  options.max_grad_norm = one_of(std::array{0.0, 4.0});
  options.max_gathered_units = 1 + below(3);
  options.max_open_gradients = 1 + below(3);
  options.reduce_buffer_bytes = one_of(std::array{0U, 5000U, 1U << 20U});
  options.overlap = below(4) != 0;
  options.prefetch_bytes =
      one_of(std::array<std::optional<std::size_t>, 4>{{{}, 0, 4000, 100'000}});
  options.buckets = {.largest_resident_unit = one_of(std::array{0U, 0U, 768U, 1U << 15U}),
                     .resident_total = one_of(std::array{1024U, 1U << 20U}),
                     .update_wave = one_of(std::array{0U, 600U, 1U << 20U})};
  run.grad_scale = 1.0 / options.max_micro_batches;
  for (int& count : run.micro_batches) {
    count = 1 + below(static_cast<std::size_t>(options.max_micro_batches));
  }
  // Unit 0 is always reduced, because a step needs at least one.
  run.omits = [seed](int iteration, int batch, ss::unit_id unit) {
    return ss::index_of(unit) > 0 &&
           noise({iteration, batch, 0, ss::tensor_id{ss::index_of(unit)}, seed}) > 0.6F;
  };
  return run;
}

}  // namespace

TEST_CASE("the four stages give the same bits and follow an unsharded reference") {
  // Each rule meets each precision once, and each world size meets each precision.
  const auto choice = GENERATE(range<std::size_t>(0, 12));
  job run =
      job_at(0, std::array{1, 2, 3, 5}[(choice + (choice / 4)) % 4], all_precisions[choice / 4]);
  run.how.rule = busy_rules[choice % 4];
  run.how.options.max_grad_norm = choice % 3 == 0 ? 0.0 : 5.0;
  run.micro_batches.assign(4, 1);
  run.lr = [](int iteration) { return 0.02 / (1 + iteration); };
  check_every_stage(run);
}

TEST_CASE("random layouts, world sizes, options and micro-batches follow the reference") {
  const auto seed = GENERATE(range(0U, 100U));
  CAPTURE(seed);
  check_every_stage(random_job(seed));
}

TEST_CASE("32 ranks follow the reference, with empty slices and reductions of one block a round") {
  // Once with every unit sharded, and once with accumulation and the small units resident.
  const bool with_resident_units = GENERATE(false, true);
  job run =
      job_at(0, 32, with_resident_units ? ss::precision_id::mixed_bf16 : ss::precision_id::fp32);
  run.how.layout = {};
  run.how.layout.add_unit(
      "tiny", {{.name = "three", .shape = {3}}, {.name = "ice", .shape = {300}, .frozen = true}});
  run.how.layout.add_unit("wide", {{.name = "wide", .shape = {(64 * ss::block_size) - 100}}});
  ss::zero_options& options = run.how.options;
  options.max_grad_norm = 1;
  options.reduce_buffer_bytes = 1;  // This is raised to one block from each rank.
  options.max_micro_batches = with_resident_units ? 2 : 1;
  options.buckets.largest_resident_unit = with_resident_units ? 1024 : 0;
  run.micro_batches = {options.max_micro_batches, 1};

  // The last rank owns nothing of the tiny unit, and its slice of the other takes two rounds.
  const ss::partition last(run.how.layout, ss::zero<3>{}, 31, 32, options.buckets);
  REQUIRE(last.owned_pieces().size() == 1);
  REQUIRE(last.owned_pieces()[0].range.size() == (2 * ss::block_size) - 100);
  check_every_stage(run);
}

TEST_CASE("the thread count does not change the bits") {
  const int ranks = GENERATE(1, 2, 3, 5);
  job run = job_at(0, ranks, all_precisions[static_cast<std::size_t>(ranks) % 3]);
  run.micro_batches = {1};
  run.how.options.max_grad_norm = 1;
  // Plain threads need eight times the work, so there only the smaller worlds split every slice.
  const std::size_t size = std::min(static_cast<std::size_t>(ranks) * 3 * work_for_a_thread,
                                    ranks <= 2 ? std::size_t{1} << 20U : std::size_t{1} << 19U);
  run.how.layout.add_unit("large", {{.name = "large", .shape = {size + 777}}});
  const outcome expected = train(run);
  for (const int stage : all_stages) {
    run.how.stage = stage;
    run.how.threads = 2 + ((stage + ranks) % 2);
    CAPTURE(name_of(run));
    CHECK(difference(train(run), expected) == none);
  }
}

TEST_CASE("thread ranks divide an automatic thread count, and keep an explicit one") {
  const auto threads_of = [](int threads) {
    return on_ranks(2, [&](ss::communicator_ref ranks) {
      return std::to_string(
          make_optimizer({.layout = small_model(), .threads = threads}, ranks)->threads());
    })[1];
  };
  CHECK(threads_of(3) == "3");
  CHECK(threads_of(0) == std::to_string(std::max(1, ss::cpu<>{}.thread_count() / 2)));
}

TEST_CASE("a reduce buffer smaller than a unit does not change the bits") {
  job run = copying(job_at(GENERATE(0, 1, 2, 3), GENERATE(2, 3), ss::precision_id::mixed_bf16));
  run.how.options.max_micro_batches = GENERATE(1, 2);
  run.micro_batches = {run.how.options.max_micro_batches, 1};
  const outcome expected = train(run);
  for (const std::size_t bytes : {1U, 2500U}) {
    run.how.options.reduce_buffer_bytes = bytes;
    CAPTURE(name_of(run), bytes);
    CHECK(difference(train(run), expected) == none);
  }
}

TEST_CASE("static stages, zero_stage and any_optimizer agree") {
  job run = job_at(GENERATE(0, 1, 2, 3), 3, ss::precision_id::mixed_bf16);
  const auto finish_at_stage = [&](trainer& self) {
    return self->partition().stage().number() == run.how.stage ? self.finish() : outcome{};
  };
  const outcome expected = train(run);
  for (const spelling type : {spelling::any, spelling::runtime_stage, spelling::static_stage}) {
    run.how.type = type;
    CAPTURE(name_of(run), type);
    CHECK(difference(train(run, finish_at_stage), expected) == none);
  }
}

TEST_CASE("single_rank and a user's communicator with random delays give the bits of threads") {
  job run = job_at(GENERATE(0, 1, 2, 3), 1, ss::precision_id::mixed_fp16);
  run.how.options.reduce_buffer_bytes = 1;
  CAPTURE(name_of(run));
  ss::single_rank alone;
  CHECK(difference(trainer(run, alone).finish(), train(run)) == none);

  run.ranks = 3;
  run.how.options.overlap = false;
  const outcome expected = train(run);
  run.how.options.overlap = GENERATE(false, true);
  run.how.options.buckets.update_wave = 1;
  std::vector<outcome> results(3);
  mailbox::run(3, [&](mailbox& self) {
    ss::with_overlap wrapped(self);
    const auto ranks = run.how.options.overlap ? ss::communicator_ref(wrapped) : self;
    results[static_cast<std::size_t>(self.rank())] = trainer(run, ranks).finish();
  });
  for (const outcome& result : results) {
    CHECK(difference(result, expected) == none);
  }
}

}  // namespace test
