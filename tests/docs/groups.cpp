// Runs the snippets of docs/groups.md.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/io.hpp>
#include <shardstep/muon.hpp>

#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace ss = shardstep;

namespace docs::groups {
namespace {

void fill_with_one(ss::tensor_id /*tensor*/, std::size_t /*first*/, std::span<float> values) {
  std::ranges::fill(values, 1.0F);
}

template <class Optimizer>
float first_of(Optimizer& optimizer, const char* tensor) {
  float value = 0;
  optimizer.read(optimizer.layout().find_tensor(tensor), 0, {&value, 1});
  return value;
}

TEST_CASE("groups.md: two rules, an unused expert, norms and an EMA") {
  constexpr std::size_t width = 8;
  const test::scratch_folder folder;
  const std::string file = folder.path() + "/ema.safetensors";
  ss::single_rank ranks;

  constexpr std::size_t matrices = 0;
  constexpr std::size_t others = 1;
  ss::layout layout;
  const ss::unit_id block = layout.add_unit(
      "block", {{.name = "qkv",
                 .shape = {3 * width, width},
                 .group = matrices,
                 .matrix = {.splits = {width, width, width}}},
                {.name = "expert", .shape = {width, width}, .group = matrices},
                {.name = "gain", .shape = {width}, .decay_factor = 0, .group = others}});

  using rules = ss::rule_groups<ss::muon, ss::adamw>;
  ss::sharded_optimizer<rules, ss::precision::mixed_bf16, ss::zero<3>> optimizer(
      layout, {ss::muon{.lr = 0.02}, ss::adamw{.lr = 1e-3}}, ranks,
      {.max_grad_norm = 1.0, .skip_unused = true, .ema_decay = 0.999});

  optimizer.initialize(fill_with_one);
  const auto backward = [](const auto& gradients) {
    std::ranges::fill(gradients["qkv"], ss::bf16(0.5F));
    std::ranges::fill(gradients["gain"], ss::bf16(0.25F));
  };
  const std::size_t tokens_for_expert = 0;
  std::vector<std::pair<std::string, ss::tensor_norms>> logged;
  const auto log = [&](const std::string& name, double gradient, double weights) {
    logged.push_back({name, {gradient, weights}});
  };
  for (int t = 0; t < 2; ++t) {
    auto gradients = optimizer.gradients(block);
    backward(gradients);
    if (tokens_for_expert == 0) {
      gradients.mark_unused("expert");
    }
    optimizer.reduce(std::move(gradients));

    const ss::step_report report = optimizer.step({.report_norms = true});
    for (const ss::tensor_id tensor : layout.tensors()) {
      const ss::tensor_norms norms = report.norms[ss::index_of(tensor)];
      log(layout.tensor(tensor).name, norms.gradient, norms.weights);
    }
  }
  CHECK(logged[1].second.gradient == 0);
  CHECK(logged[1].second.weights == width);
  CHECK(logged[2].second.gradient == std::sqrt(0.5));
  CHECK(first_of(optimizer, "expert") == 1);
  CHECK(first_of(optimizer, "qkv") < 0.995F);
  CHECK(std::abs(first_of(optimizer, "gain") - 0.998F) < 1e-6F);

  float averaged = 0;
  const auto evaluate = [&] { averaged = first_of(optimizer, "gain"); };

  optimizer.swap_in_ema();
  evaluate();                           // gather gives the average
  ss::export_weights(optimizer, file);  // and so does an export
  optimizer.swap_out_ema();

  CHECK(std::abs(averaged - 0.998999F) < 1e-6F);
}

TEST_CASE("groups.md: a loss that is weighted by tokens") {
  ss::layout layout;
  const ss::unit_id unit = layout.add_unit("w", {{.name = "w", .shape = {1}}});
  float trained = 0;
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<ss::sgd, ss::precision::fp32, ss::zero<2>> optimizer(layout, {.lr = 1},
                                                                               ranks);
    optimizer.initialize(fill_with_one);
    // One token with a gradient of 8, and three with 4 each.
    const double own_tokens = ranks.rank() == 0 ? 1 : 3;
    auto gradients = optimizer.gradients(unit);
    gradients[0][0] = ranks.rank() == 0 ? 8 : 12;
    optimizer.reduce(std::move(gradients));

    const std::vector<double> tokens = ss::gather_values(ranks, own_tokens);
    optimizer.step({.grad_scale = ranks.size() / std::reduce(tokens.begin(), tokens.end())});

    if (const float mine = first_of(optimizer, "w"); ranks.rank() == 0) {
      trained = mine;
    }
  });
  CHECK(trained == 1 - 5);
}

}  // namespace
}  // namespace docs::groups
