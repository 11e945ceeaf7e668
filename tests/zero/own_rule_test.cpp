// A user's own rule gets every ISA and every stage.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/single.hpp>
#include <shardstep/comm/threads.hpp>
#include <shardstep/io.hpp>
#include <shardstep/zero/any_optimizer.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>

#include "../../examples/own_rule/clamped_adam.hpp"
#include "descent.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/isas.hpp"
#include "support/refusal.hpp"
#include "support/scratch_folder.hpp"

namespace {

namespace ss = shardstep;

using optimizer = ss::sharded_optimizer<descent, ss::precision::fp32, ss::zero_stage>;

/// 700 weights of 100.
optimizer make_optimizer(int stage, ss::communicator_ref ranks) {
  ss::layout model;
  model.add_unit("only", {{.name = "w", .shape = {700}}});
  optimizer made(model, {}, ss::zero_stage{stage}, ranks);
  made.write(ss::tensor_id{0}, 0, std::vector<float>(700, 100));
  return made;
}

/// Each rank's gradient is its number.
void iterate(optimizer& trained) {
  auto gradients = trained.gradients(ss::unit_id{0});
  std::ranges::fill(gradients["w"], static_cast<float>(trained.partition().rank()));
  trained.reduce(std::move(gradients));
  trained.step();
}

constexpr std::size_t clamped_size = 1001;
constexpr unsigned clamped_steps = 4;

/// Rank 0's weights after the example's rule has run on 2 ranks.
std::vector<float> train_clamped(const ss::cpu<>& device, int stage) {
  ss::layout model;
  const ss::unit_id unit = model.add_unit("only", {{.name = "w", .shape = {clamped_size}}});
  const clamped_adam rule{.lr = 0.1, .limit = 0.75};
  std::vector weights(2, test::random_floats(0, clamped_size));
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<clamped_adam, ss::precision::fp32, ss::zero_stage> trained(
        model, rule, ss::zero_stage{stage}, ranks, {}, device);
    std::vector<float>& mine = weights[static_cast<std::size_t>(ranks.rank())];
    trained.write(ss::tensor_id{0}, 0, mine);
    for (unsigned t = 1; t <= clamped_steps; ++t) {
      auto gradients = trained.gradients(unit);
      std::ranges::copy(test::random_floats(t, clamped_size), gradients["w"].begin());
      trained.reduce(std::move(gradients));
      trained.step();
    }
    trained.read(ss::tensor_id{0}, 0, mine);
  });
  return weights[0];
}

/// The same from Adam's paper, in doubles.
std::vector<double> clamped_reference() {
  const std::vector<float> start = test::random_floats(0, clamped_size);
  std::vector<double> w(start.begin(), start.end());
  std::vector<double> m(clamped_size);
  std::vector<double> v(clamped_size);
  for (unsigned t = 1; t <= clamped_steps; ++t) {
    const std::vector<float> g = test::random_floats(t, clamped_size);
    for (std::size_t i = 0; i < clamped_size; ++i) {
      m[i] = 0.9 * m[i] + 0.1 * g[i];
      v[i] = 0.999 * v[i] + 0.001 * g[i] * g[i];
      const double root = std::sqrt(v[i] / (1 - std::pow(0.999, t)));
      w[i] = std::clamp(w[i] - 0.1 * m[i] / (1 - std::pow(0.9, t)) / (root + 1e-8), -0.75, 0.75);
    }
  }
  return w;
}

}  // namespace

TEST_CASE("the example's clamped Adam gives the same, right bits on every ISA at every stage") {
  const std::vector<float> first = train_clamped(test::every_isa().front(), 0);
  const std::vector<double> expected = clamped_reference();
  for (std::size_t i = 0; i < clamped_size; ++i) {
    REQUIRE_THAT(first[i], test::WithinAbs(expected[i], 1e-6));
  }
  for (const ss::cpu<>& device : test::every_isa()) {
    for (const int stage : {0, 1, 2, 3}) {
      CAPTURE(test::name_of(device), stage);
      CHECK(train_clamped(device, stage) == first);
    }
  }
}

TEST_CASE("a user's rule without states trains at every stage, and can change between steps") {
  const int stage = GENERATE(0, 1, 2, 3);
  CAPTURE(stage);
  std::vector weights(3, std::vector<float>(700));
  ss::run_ranks(3, [&](ss::thread_communicator& ranks) {
    optimizer trained = make_optimizer(stage, ranks);
    iterate(trained);
    trained.set_rule({.lr = 2, .gain = 4});
    iterate(trained);
    trained.read(ss::tensor_id{0}, 0, weights[static_cast<std::size_t>(ranks.rank())]);
  });
  CHECK(weights == std::vector(3, std::vector(700, 100 - 0.5F - 8)));
}

TEST_CASE("ranks that differ in a rule's own hyperparameter are told so") {
  std::vector<std::string> errors(2);
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    optimizer trained = make_optimizer(0, ranks);
    trained.set_rule({.gain = 1.0 + ranks.rank()});
    errors[static_cast<std::size_t>(ranks.rank())] =
        test::refusal<ss::communication_error>([&] { iterate(trained); });
  });
  CHECK_THAT(errors[0], test::contains("hyperparameters"));
  CHECK(errors[1] == errors[0]);
}

TEST_CASE("a resume with another value of a rule's own hyperparameter gives both") {
  const test::scratch_folder folder;
  ss::single_rank alone;
  optimizer trained = make_optimizer(0, alone);
  trained.set_rule({.gain = 0.25});
  const auto path = ss::save_checkpoint(trained, folder.path());
  CHECK(ss::load_checkpoint(trained, path).warnings.empty());
  trained.set_rule({.gain = 4});
  CHECK_THAT(ss::load_checkpoint(trained, path).warnings.at(0),
             test::contains("field 2 of descent = 0.25; going on with 4"));
}

TEST_CASE("run_ranks rethrows the exception of a fill, not its echo on the other ranks") {
  const auto work = [](ss::thread_communicator& ranks) {
    optimizer trained = make_optimizer(3, ranks);
    trained.initialize([&](ss::tensor_id, std::size_t, std::span<float>) {
      if (ranks.rank() == 1) {
        throw std::out_of_range("no such file");
      }
    });
  };
  for (int attempt = 0; attempt < 20; ++attempt) {
    CHECK_THROWS_AS(ss::run_ranks(3, work), std::out_of_range);
  }
}

// A span from a temporary handle would outlive its buffer.
template <class View>
concept gives_spans = requires { std::declval<View>()[std::size_t{0}]; };
static_assert(gives_spans<const optimizer::weights_view&> && !gives_spans<optimizer::weights_view>);
static_assert(!gives_spans<ss::any_optimizer<>::weights_view>);
