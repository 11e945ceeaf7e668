// ZeRO on the caller's own weights and gradients, and buffers that are poisoned on release.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <shardstep/io.hpp>

#include "groups/group_job.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::groups {
namespace {

TEST_CASE("the caller's buffers give the bits of the library's own") {
  const scratch_folder folder;
  for (const ss::precision_id precision :
       {ss::precision_id::fp32, ss::precision_id::mixed_bf16, ss::precision_id::compact}) {
    const group_job base{.precision = precision, .iterations = 3};
    const results expected = on_cpu(base);
    group_job replicated = lent(at(base, 1, 4), lending::flat);
    replicated.options.replicas = 2;
    for (const group_job& run :
         {lent(base, lending::list), lent(at(base, 0, 2), lending::flat_without_frozen),
          lent(at(base, 1, 4), lending::list), replicated,
          lent(offloaded(at(base, 1, 2), ss::tier::disk, folder.path()), lending::flat)}) {
      CAPTURE(name_of(run), run.lends);
      CHECK(difference(on_cpu(run), expected) == none);
    }
  }
}

TEST_CASE("so do long tensors, of which some windows are packed and others not") {
  const group_job base = with_long_tensors();
  const results expected = on_cpu(base);
  group_job in_groups = lent(at(base, 0, 4), lending::flat);
  in_groups.options.group_size = 2;
  for (const group_job& run :
       {lent(at(base, 1, 2), lending::flat), lent(at(base, 1, 2), lending::list),
        lent(at(base, 0, 4), lending::list), in_groups}) {
    CAPTURE(name_of(run), run.lends);
    CHECK(difference(on_cpu(run), expected) == none);
  }
}

TEST_CASE("checkpoints pass between the caller's buffers and the library's") {
  const group_job own = at({.precision = ss::precision_id::mixed_bf16}, 3, 2);
  const group_job callers = lent(at(own, 1, 4), lending::flat);
  const results unbroken = on_cpu(own);
  for (const auto& jobs : {std::pair{own, callers}, std::pair{callers, own}}) {
    const scratch_folder folder;
    on_cpu(jobs.first, [&](rank_loop& loop) {
      loop.run_to(2);
      ss::save_checkpoint(loop, folder.path());
      return results{};
    });
    const results resumed = on_cpu(jobs.second, [&](rank_loop& loop) {
      static_cast<void>(ss::load_latest_checkpoint(loop, folder.path()));
      return loop.finish();
    });
    CHECK(difference(resumed, unbroken) == none);
  }
}

template <class Precision = ss::precision::fp32>
using descent = ss::sharded_optimizer<ss::sgd, Precision, ss::zero_stage>;

ss::layout a_and_b() {
  ss::layout model;
  model.add_unit("unit", {{.name = "a", .shape = {300}}, {.name = "b", .shape = {100}}});
  return model;
}

TEST_CASE("weights that are filled after construction, or adopted later, reach the master") {
  std::vector<ss::bf16> weights(400);
  std::vector<ss::bf16> gradients(400, ss::bf16(1.0F));
  ss::single_rank alone;
  descent<ss::precision::mixed_bf16> optimizer(
      a_and_b(), {.lr = 0.25}, ss::zero_stage{1}, alone,
      {.buffers = ss::caller_buffers(std::span{weights}, std::span{gradients})});
  std::ranges::fill(weights, ss::bf16(3.0F));
  optimizer.step();
  CHECK(static_cast<float>(weights[399]) == 2.75F);
  weights[399] = ss::bf16(7.0F);
  optimizer.adopt_weights();
  optimizer.step();
  CHECK(static_cast<float>(weights[399]) == 6.75F);
  CHECK(optimizer.memory().host == ss::memory_use{.states = sizeof(float) * 3 * 256});
}

TEST_CASE("weights that are filled after construction are read, saved and kept beside a write") {
  const scratch_folder folder;
  std::vector<ss::bf16> weights(400);
  std::vector<ss::bf16> gradients(400, ss::bf16(1.0F));
  ss::single_rank alone;
  descent<ss::precision::mixed_bf16> optimizer(
      a_and_b(), {.lr = 0.25}, ss::zero_stage{1}, alone,
      {.buffers = ss::caller_buffers(std::span{weights}, std::span{gradients})});
  CHECK_THAT(error_of([&] { ss::load_weights(optimizer, folder.path()); }), contains("has no"));
  std::ranges::fill(weights, ss::bf16(3.0F));
  float value = 0;
  optimizer.read(ss::tensor_id{0}, 0, {&value, 1});
  CHECK(value == 3);
  ss::save_checkpoint(optimizer, folder.path());
  optimizer.write(ss::tensor_id{1}, 0, std::vector{5.0F});
  optimizer.step();
  CHECK(static_cast<float>(weights[0]) == 2.75F);
  CHECK(static_cast<float>(weights[300]) == 4.75F);
  static_cast<void>(ss::load_latest_checkpoint(optimizer, folder.path()));
  CHECK(static_cast<float>(weights[300]) == 3);
}

TEST_CASE("replicas whose buffers start apart take the weights of the first") {
  const int ranks_in_job = GENERATE(2, 4);
  const auto seen = on_ranks(ranks_in_job, [&](ss::communicator_ref ranks) {
    std::vector<float> weights(400, static_cast<float>(ranks.rank() + 1));
    std::vector<float> gradients(400);
    const descent<> optimizer(
        a_and_b(), {}, ss::zero_stage{1}, ranks,
        {.replicas = 2, .buffers = ss::caller_buffers(std::span{weights}, std::span{gradients})});
    return ss::detail::concat(weights[0], " ", weights[399]);
  });
  CHECK(seen == std::vector<std::string>(seen.size(), ranks_in_job == 2 ? "1 1" : "1 2"));
}

TEST_CASE("bad buffers are named on every rank, and left as they were") {
  const auto refusal_of = [](auto make, int stage = 1, int micro_batches = 1) {
    const std::vector<std::string> errors = on_ranks(2, [&](ss::communicator_ref ranks) {
      std::vector<float> memory(900, static_cast<float>(ranks.rank()));
      const std::string error = error_of([&] {
        const descent<> optimizer(
            a_and_b(), {}, ss::zero_stage{stage}, ranks,
            {.max_micro_batches = micro_batches, .buffers = make(std::span{memory}, ranks.rank())});
      });
      return std::ranges::count(memory, memory[0]) == 900 ? error : "changed";
    });
    return errors[0] == errors[1] ? errors[0] : "the ranks differ";
  };
  using floats = std::span<float>;
  const auto flat = [](floats all, int /*rank*/) {
    return ss::caller_buffers(all.first(400), all.last(400));
  };
  const auto listed = [](auto... arrays) {
    ss::caller_buffers buffers;
    (buffers.add(arrays.first, arrays.second), ...);
    return buffers;
  };
  CHECK_THAT(refusal_of([](floats all, int rank) {
               return ss::caller_buffers(all.first(400), all.last(rank == 1 ? 399 : 400));
             }),
             contains("usage_error") && contains("flat gradients have 399 elements") &&
                 contains("rank 1"));
  CHECK_THAT(refusal_of([](floats all, int /*rank*/) {
               return ss::caller_buffers(all.first(400), all.subspan(399, 400));
             }),
             contains("the flat weights and the flat gradients overlap"));
  CHECK_THAT(refusal_of([&](floats all, int /*rank*/) {
               return listed(std::pair{all.first(300), all.last(300)},
                             std::pair{all.subspan(300, 100), all.subspan(299, 100)});
             }),
             contains("the weights of 'a' and the gradients of 'b' overlap"));
  CHECK_THAT(refusal_of([&](floats all, int /*rank*/) {
               return listed(std::pair{all.first(300), all.last(300)});
             }),
             contains("list 1 tensors, and the layout has 2"));
  CHECK_THAT(refusal_of([](floats all, int /*rank*/) {
               return ss::caller_buffers(all.first(400),
                                         std::span{reinterpret_cast<ss::bf16*>(&all[400]), 400});
             }),
             contains("are bf16, but this precision has them in fp32"));
  std::vector<float> captured(400);
  CHECK_THAT(refusal_of([&](floats all, int /*rank*/) {
               return ss::caller_buffers(std::span{captured}, all.last(400));
             }),
             contains("the flat weights overlap the buffers of rank 0") && contains("on rank 1"));
  CHECK_THAT(refusal_of(flat, 2), contains("stage 0 or 1"));
  CHECK_THAT(refusal_of(flat, 1, 2), contains("add micro-batches up in your gradients"));
}

TEST_CASE("the calls for the caller's buffers are refused out of turn, and without any") {
  std::vector<float> weights(400);
  std::vector<float> gradients(400, 1.0F);
  ss::single_rank alone;
  descent<> optimizer(a_and_b(), {.lr = 1}, ss::zero_stage{0}, alone,
                      {.buffers = ss::caller_buffers(std::span{weights}, std::span{gradients})});
  optimizer.reduce(ss::unit_id{0});
  CHECK_THAT(error_of([&] { optimizer.reduce(ss::unit_id{0}); }), contains("reduced already"));
  CHECK_THAT(error_of([&] { optimizer.reduce(ss::unit_id{1}); }), contains("no unit 1"));
  CHECK_THAT(error_of([&] { optimizer.mark_unused(ss::tensor_id{0}); }),
             contains("mark it before"));
  optimizer.step();
  CHECK(weights == std::vector(400, -1.0F));

  descent<> usual(a_and_b(), {}, ss::zero_stage{0}, alone);
  CHECK_THAT(error_of([&] { usual.adopt_weights(); }), contains("set options.buffers"));
}

TEST_CASE("poison changes no result") {
  const scratch_folder folder;
  group_job base{.precision = ss::precision_id::mixed_fp16, .iterations = 2};
  const results expected = on_cpu(base);
  base.options.poison_released = true;
  group_job copying = at(base, 3, 4);
  copying.options.share_memory = false;
  for (const group_job& run : {base, at(base, 1, 2), at(base, 2, 2), at(base, 3, 2), copying,
                               lent(at(base, 1, 2), lending::flat),
                               offloaded(at(base, 3, 2), ss::tier::disk, folder.path())}) {
    CAPTURE(name_of(run));
    CHECK(difference(on_cpu(run), expected) == none);
  }
}

TEST_CASE("with it, the next unit's gradients do not take the buffer that was just reduced") {
  ss::layout model = a_and_b();
  model.add_unit("twin", {{.name = "c", .shape = {300}}, {.name = "d", .shape = {100}}});
  const auto seen = on_ranks(2, [&](ss::communicator_ref ranks) {
    descent<> optimizer(model, {}, ss::zero_stage{3}, ranks, {.poison_released = true});
    auto gradients = optimizer.gradients(ss::unit_id{1});
    const std::span<float> stale = gradients["c"];
    optimizer.reduce(std::move(gradients));
    const auto next = optimizer.gradients(ss::unit_id{0});
    return std::string{std::isnan(stale[0]) ? "NaN" : "reused"};
  });
  CHECK(seen == std::vector<std::string>(2, "NaN"));
}

TEST_CASE("with it, a span that outlives its last handle holds NaN at every stage") {
  const int stage = GENERATE(0, 3);
  const auto seen = on_ranks(2, [&](ss::communicator_ref ranks) {
    descent<> optimizer(a_and_b(), {}, ss::zero_stage{stage}, ranks, {.poison_released = true});
    optimizer.initialize([](auto, auto, auto values) { std::ranges::fill(values, 2.0F); });
    auto first = optimizer.gather(ss::unit_id{0});
    auto second = optimizer.gather(ss::unit_id{0});
    const std::span<const float> weights = first["b"];
    first.release();
    const float while_held = weights[99];
    second.release();
    auto gradients = optimizer.gradients(ss::unit_id{0});
    const std::span<float> stale = gradients["a"];
    optimizer.reduce(std::move(gradients));
    const auto again = optimizer.gather(ss::unit_id{0});
    return ss::detail::concat(while_held, " ", again["b"][0], std::isnan(weights[99]) ? " NaN" : "",
                              std::isnan(stale[0]) ? " NaN" : "");
  });
  CHECK(seen == std::vector<std::string>(2, "2 2 NaN NaN"));
}

}  // namespace
}  // namespace test::groups
