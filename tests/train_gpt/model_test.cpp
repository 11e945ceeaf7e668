// The model in double precision, where rounding cannot hide a wrong formula.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "gpt_reference.hpp"
#include "model/architecture.hpp"
#include "model/gpt_definition.hpp"
#include "random.hpp"
#include "support/catch.hpp"

namespace train_gpt {
namespace {

// No two sizes are equal, so that a transposed or swapped one cannot go unseen.
constexpr gpt_config config{.vocabulary = 11, .context = 7, .width = 6, .heads = 2, .layers = 2};
constexpr std::size_t length = 5;

using unit_values = std::vector<std::vector<double>>;

template <class T>
unit_spans<T> spans_of(unit_values& values) {
  return {values.begin(), values.end()};
}

std::vector<double> noise(std::size_t size, std::size_t key) {
  std::vector<double> values(size);
  for (std::size_t i = 0; i < size; ++i) {
    values[i] = 0.5 * to_bell_curve(random_bits(0, purpose::initial_weight, key, i));
  }
  return values;
}

/// A model whose weights, biases included, are large enough to bend every non-linearity.
struct small_model {
  std::vector<unit_description> units{describe_outer(config), describe_block(config, 0),
                                      describe_block(config, 1)};
  std::vector<unit_values> weights;
  std::vector<token> inputs{3, 1, 4, 1, 5, 9, 2, 6, 5, 3};
  std::vector<token> targets{1, 4, 1, 5, 10, 2, 6, 5, 3, 0};
  gpt<double> model{config};

  small_model() {
    for (std::size_t key = 0; const unit_description& unit : units) {
      weights.emplace_back();
      for (const tensor_description& tensor : unit.tensors) {
        weights.back().push_back(noise(tensor.size(), key++));
      }
    }
  }

  void forward(std::span<const token> tokens, std::size_t sequence_length) {
    model.embed(spans_of<const double>(weights[0]), tokens, sequence_length);
    for (std::size_t layer = 0; layer < config.layers; ++layer) {
      model.forward_block(layer, spans_of<const double>(weights[1 + layer]));
    }
    model.predict(spans_of<const double>(weights[0]));
  }

  double loss() {
    forward(inputs, length);
    return model.loss(targets);
  }

  void add_gradients(std::vector<unit_values>& grads, double loss_scale) {
    forward(inputs, length);
    model.backward_loss(spans_of<const double>(weights[0]), targets, loss_scale);
    for (std::size_t layer = config.layers; layer-- > 0;) {
      model.backward_block(layer, spans_of<const double>(weights[1 + layer]),
                           spans_of<double>(grads[1 + layer]));
    }
    model.backward_outer(spans_of<double>(grads[0]), inputs);
  }

  [[nodiscard]] testing::reference_gpt reference() const {
    testing::reference_gpt result{.tensors = {}, .layers = config.layers, .heads = config.heads};
    for (std::size_t unit = 0; unit < units.size(); ++unit) {
      for (std::size_t position = 0; position < weights[unit].size(); ++position) {
        result.tensors[units[unit].tensors[position].name] = weights[unit][position];
      }
    }
    return result;
  }
};

TEST_CASE("predictions and loss equal those of GPT-2 in plain loops", "[train_gpt]") {
  small_model small;
  double expected_loss = 0;
  for (std::size_t first = 0; first < small.inputs.size(); first += length) {
    const auto sequence = std::span{small.inputs}.subspan(first, length);
    const auto expected = small.reference()(sequence);
    for (std::size_t position = 0; position < length; ++position) {
      small.forward(sequence.first(position + 1), position + 1);
      const std::vector<double> actual = small.model.next_log_probabilities();
      REQUIRE(actual.size() == config.vocabulary);
      for (std::size_t next = 0; next < actual.size(); ++next) {
        CAPTURE(first, position, next);
        REQUIRE(std::abs(actual[next] - expected[position][next]) < 1e-12);
      }
      expected_loss -= expected[position][small.targets[first + position]];
    }
  }
  CHECK(std::abs(small.loss() - (expected_loss / static_cast<double>(small.inputs.size()))) <
        1e-12);
}

TEST_CASE("each element's gradient equals its finite difference", "[train_gpt]") {
  small_model small;
  std::vector<unit_values> grads;
  grads.reserve(small.units.size());
  for (const unit_description& unit : small.units) {
    grads.emplace_back();
    for (const tensor_description& tensor : unit.tensors) {
      grads.back().emplace_back(tensor.size());
    }
  }
  // The scales sum to one, which also shows that gradients are scaled and added.
  small.add_gradients(grads, 0.25);
  small.add_gradients(grads, 0.75);

  constexpr double h = 1e-5;
  for (std::size_t unit = 0; unit < grads.size(); ++unit) {
    for (std::size_t position = 0; position < grads[unit].size(); ++position) {
      CAPTURE(small.units[unit].tensors[position].name);
      double largest = 0;
      for (std::size_t i = 0; i < grads[unit][position].size(); ++i) {
        double& weight = small.weights[unit][position][i];
        const double original = weight;
        weight = original + h;
        const double above = small.loss();
        weight = original - h;
        const double below = small.loss();
        weight = original;

        const double expected = (above - below) / (2 * h);
        CAPTURE(i, expected, grads[unit][position][i]);
        REQUIRE(std::abs(grads[unit][position][i] - expected) < 1e-8);
        largest = std::max(largest, std::abs(expected));
      }
      CHECK(largest > 1e-4);  // The tolerance is far below what is being measured.
    }
  }
}

TEST_CASE("every slice of a large vocabulary gets its gradient", "[train_gpt]") {
  constexpr gpt_config large{.vocabulary = 1100, .context = 3, .width = 4, .heads = 1, .layers = 0};
  const std::vector<token> inputs{1099, 0, 512};
  const std::vector<token> targets{511, 1024, 700};
  unit_values weights;
  unit_values grads;
  for (const tensor_description& tensor : describe_outer(large).tensors) {
    weights.push_back(noise(tensor.size(), weights.size()));
    grads.emplace_back(tensor.size());
  }
  gpt<double> model(large);
  const auto loss = [&] {
    model.embed(spans_of<const double>(weights), inputs, inputs.size());
    model.predict(spans_of<const double>(weights));
    return model.loss(targets);
  };
  loss();
  model.backward_loss(spans_of<const double>(weights), targets, 1);
  model.backward_outer(spans_of<double>(grads), inputs);

  constexpr double h = 1e-5;
  for (const std::size_t id : {0U, 511U, 512U, 700U, 1023U, 1024U, 1099U}) {
    double& weight = weights[outer::wte][id * large.width];
    weight += h;
    const double above = loss();
    weight -= 2 * h;
    const double expected = (above - loss()) / (2 * h);
    weight += h;
    CAPTURE(id, expected);
    CHECK(std::abs(expected) > 1e-5);
    CHECK(std::abs(grads[outer::wte][id * large.width] - expected) < 1e-8);
  }
}

/// All that a layer computes, with its parameters and gradients `offset` elements into a buffer.
template <class Layer>
std::vector<double> results_at(std::size_t offset, std::size_t weight_size, std::size_t width) {
  const std::vector<double> values = noise(2 * (weight_size + width), 0);
  std::vector<double> buffer(offset + values.size());
  const auto used = std::span{buffer}.subspan(offset);
  std::ranges::copy(values, used.begin());
  const auto second_half = used.subspan(weight_size + width);
  const weight_and_bias<const double> parameters{used.first(weight_size),
                                                 used.subspan(weight_size, width)};
  const weight_and_bias<double> grads{second_half.first(weight_size), second_half.last(width)};

  const std::vector<double> x = noise(37 * width, 1);
  Layer layer;
  const matrix<double> y =
      layer.forward(parameters, as_matrix(std::span{x}, static_cast<Eigen::Index>(width)));
  const matrix<double> dx = layer.backward(parameters, grads, y);

  std::vector<double> results(used.begin(), used.end());
  const auto flat_dx = dx.reshaped();
  results.insert(results.end(), flat_dx.begin(), flat_dx.end());
  return results;
}

TEST_CASE("layers give the same bits wherever their parameters lie", "[train_gpt]") {
  constexpr std::size_t width = 19;
  for (std::size_t offset = 1; offset < 8; ++offset) {
    CAPTURE(offset);
    CHECK(results_at<linear<double>>(offset, width * width, width) ==
          results_at<linear<double>>(0, width * width, width));
    CHECK(results_at<layer_norm<double>>(offset, width, width) ==
          results_at<layer_norm<double>>(0, width, width));
  }
}

}  // namespace
}  // namespace train_gpt
