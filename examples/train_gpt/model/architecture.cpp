#include "model/architecture.hpp"

#include <cmath>
#include <functional>
#include <numeric>

#include "random.hpp"

namespace train_gpt {
namespace {

constexpr double weight_deviation = 0.02;

void add_layer_norm(unit_description& unit, const std::string& name, std::size_t width) {
  unit.tensors.push_back({.name = name + ".weight", .shape = {width}, .initial_mean = 1});
  unit.tensors.push_back({.name = name + ".bias", .shape = {width}});
}

void add_linear(unit_description& unit, const std::string& name, std::size_t inputs,
                std::size_t outputs, double deviation, std::size_t matrices = 1) {
  unit.tensors.push_back({.name = name + ".weight",
                          .shape = {inputs, outputs},
                          .initial_deviation = deviation,
                          .matrices = matrices});
  unit.tensors.push_back({.name = name + ".bias", .shape = {outputs}});
}

void add_embedding(unit_description& unit, const std::string& name, std::size_t entries,
                   std::size_t width) {
  unit.tensors.push_back(
      {.name = name + ".weight", .shape = {entries, width}, .initial_deviation = weight_deviation});
}

}  // namespace

std::size_t tensor_description::size() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>{});
}

float tensor_description::initial_value(std::uint64_t seed, std::size_t tensor,
                                        std::size_t index) const {
  const double noise = to_bell_curve(random_bits(seed, purpose::initial_weight, tensor, index));
  return static_cast<float>(initial_mean + (initial_deviation * noise));
}

std::size_t unit_description::size() const {
  std::size_t total = 0;
  for (const tensor_description& tensor : tensors) {
    total += tensor.size();
  }
  return total;
}

unit_description describe_outer(const gpt_config& config) {
  unit_description unit{.name = "outer", .tensors = {}};
  add_embedding(unit, "wte", config.vocabulary, config.width);
  add_embedding(unit, "wpe", config.context, config.width);
  add_layer_norm(unit, "ln_f", config.width);
  return unit;
}

unit_description describe_block(const gpt_config& config, std::size_t layer) {
  // Two projections a block add to the residual stream. Shrinking them keeps its variance
  // independent of the depth.
  const double residual_deviation =
      weight_deviation / std::sqrt(2 * static_cast<double>(config.layers));
  const std::size_t width = config.width;
  const std::string name = "h." + std::to_string(layer);

  unit_description unit{.name = name, .tensors = {}};
  add_layer_norm(unit, name + ".ln_1", width);
  add_linear(unit, name + ".attn.c_attn", width, 3 * width, weight_deviation, 3);  // Q, K and V.
  add_linear(unit, name + ".attn.c_proj", width, width, residual_deviation);
  add_layer_norm(unit, name + ".ln_2", width);
  add_linear(unit, name + ".mlp.c_fc", width, 4 * width, weight_deviation);
  add_linear(unit, name + ".mlp.c_proj", 4 * width, width, residual_deviation);
  return unit;
}

}  // namespace train_gpt
