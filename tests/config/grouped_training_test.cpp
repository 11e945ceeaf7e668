// From a file of type SGD, Lamb or Muon to updated weights. docs/deepspeed.md quotes `train`.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <fstream>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/deepspeed.hpp>
#include <shardstep/muon.hpp>

#include "config/reading.hpp"
#include "support/scratch_folder.hpp"

namespace {

constexpr std::size_t bias_size = 4;
constexpr double gradient = 0.5;

/// Makes two steps from weights of 1, with that `gradient` everywhere. Returns a weight of a matrix
/// and one of a vector.
std::array<double, 2> train(const std::string& keys) {
  const test::scratch_folder folder;
  const std::string path = folder.path() + "/ds_config.json";
  std::ofstream(path) << "gradient_clipping: 0, " << keys;
  ss::single_rank ranks;
  std::vector<ss::tensor_spec> tensors{{.name = "weight", .shape = {2, 2}},
                                       {.name = "bias", .shape = {bias_size}}};

  // NOLINTNEXTLINE(readability-static-accessed-through-instance): the manual quotes it.
  const ds::grouped_config config = ds::read_grouped_config(path, {.ranks = ranks.size()});
  for (ss::tensor_spec& tensor : tensors) {
    tensor.group = config.group_of(tensor);
  }
  ss::layout layout;
  layout.add_unit("block", tensors);
  ss::any_optimizer<> optimizer = ds::make_optimizer(layout, config, ranks);

  optimizer.initialize([](ss::tensor_id /*tensor*/, std::size_t /*first*/,
                          std::span<float> values) { std::ranges::fill(values, 1.0F); });
  while (optimizer.step_count() < 2) {
    auto gradients = optimizer.gradients(ss::unit_id{});
    for (const ss::tensor_id tensor : layout.tensors()) {
      std::ranges::fill(std::get<std::span<float>>(gradients[tensor]), float{gradient});
    }
    optimizer.reduce(std::move(gradients));
    config.apply_schedule(optimizer);
    optimizer.step();
  }

  std::array<double, 2> weights{};
  for (const ss::tensor_id tensor : layout.tensors()) {
    float weight = 0;
    optimizer.read(tensor, bias_size - 1, std::span{&weight, 1});
    weights.at(ss::index_of(tensor)) = weight;
  }
  return weights;
}

}  // namespace

TEST_CASE("a config of type SGD trains as torch.optim.SGD") {
  CHECK(train("optimizer: {type: SGD, params: {lr: 0.25}}")[0] == 1 - 0.25 * (0.5 + 0.5));
  CHECK(train("optimizer: {type: SGD, params: {lr: 0.25, momentum: 0.5}}")[0] ==
        1 - 0.25 * (0.5 + 0.75));
}

TEST_CASE("a config of type Lamb trains as FusedLamb, with the betas of OneCycle") {
  double w = 1;
  double m = 0;
  double v = 0;
  for (const auto& [t, lr, beta1] : {std::array{1.0, 0.1, 0.5}, {2.0, 0.2, 0.625}}) {
    m = beta1 * m + (1 - beta1) * gradient;
    v = 0.99 * v + 0.01 * gradient * gradient;
    const double u = m / (std::sqrt(v) + 1e-8) + 0.25 * w;
    const double correction = std::sqrt(1 - std::pow(0.99, t)) / (1 - std::pow(beta1, t));
    w -= lr * correction * std::min(w / u, 0.185) * u;  // Only the first ratio is above that.
  }
  CHECK_THAT(train("optimizer: {type: Lamb, params: {weight_decay: 0.25, max_coeff: 0.185}}, "
                   "scheduler: {type: OneCycle, params: {cycle_min_lr: 0.1, cycle_max_lr: 0.3, "
                   "cycle_min_mom: 0.5, cycle_max_mom: 0.75, cycle_first_step_size: 2}}")[0],
             test::WithinAbs(w, 1e-6));
}

TEST_CASE("a config of type Muon trains a matrix with Muon, and a vector with AdamW") {
  // A constant matrix has one singular value, and each of its elements is half of that.
  double singular = 1;
  for (int i = 0; i < 5; ++i) {
    singular = 3.4445 * singular - 4.7750 * std::pow(singular, 3) + 2.0315 * std::pow(singular, 5);
  }
  const auto [matrix, vector] =
      train("optimizer: {type: Muon, params: {muon_lr: 0.25, adam_lr: 0.125}}");
  CHECK_THAT(matrix, test::WithinAbs(1 - 2 * 0.25 * singular / 2, 0.02));
  CHECK_THAT(vector, test::WithinAbs(1 - 2 * 0.125, 1e-6));
}
