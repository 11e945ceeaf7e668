#include "sharded_gpt.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iomanip>
#include <sstream>
#include <utility>

#include "make_optimizer.hpp"

namespace train_gpt {
namespace {

ss::tensor_spec spec_of(const tensor_description& tensor, bool with_muon) {
  // Matrices decay; biases and LayerNorm's gains do not.
  const double decay_factor = tensor.shape.size() > 1 ? 1 : 0;
  ss::tensor_spec spec{.name = tensor.name, .shape = tensor.shape, .decay_factor = decay_factor};
  if (with_muon && tensor.matrices == 0) {
    spec.group = 1;
  } else if (with_muon) {
    spec.matrix = {.inputs_first = true,
                   .splits = std::vector(tensor.matrices, tensor.shape[1] / tensor.matrices)};
  }
  return spec;
}

}  // namespace

gpt_layout::gpt_layout(const gpt_config& config, bool with_muon) {
  const auto add = [&](const unit_description& unit) {
    std::vector<ss::tensor_spec> specs;
    for (const tensor_description& tensor : unit.tensors) {
      specs.push_back(spec_of(tensor, with_muon));
      tensors.push_back(tensor);
    }
    return layout.add_unit(unit.name, std::move(specs));
  };
  outer = add(describe_outer(config));
  for (std::size_t layer = 0; layer < config.layers; ++layer) {
    blocks.push_back(add(describe_block(config, layer)));
  }
}

sharded_gpt::sharded_gpt(const settings& run, const recipe& chosen, ss::communicator_ref ranks,
                         const ss::cpu<>& device)
    : units_(run.model, chosen.has_muon()),
      optimizer_(make_optimizer(units_.layout, chosen, ranks, device)),
      model_(run.model),
      room_(run.model, device) {
  if (!run.model_dir.empty()) {
    return;
  }
  optimizer_.initialize([&](ss::tensor_id id, std::size_t first, std::span<float> values) {
    const std::size_t tensor = ss::index_of(id);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = units_.tensors[tensor].initial_value(run.seed, tensor, first + i);
    }
  });
}

template <class Use>
void sharded_gpt::with_weights(ss::unit_id unit, Use use) {
  const auto gathered = optimizer_.gather(unit);
  use(room_.weights(gathered));
  room_.clear();
}

template <class Fill>
void sharded_gpt::with_gradients(ss::unit_id unit, Fill fill) {
  auto opened = optimizer_.gradients(unit, ss::gradient_start::unset);
  const unit_spans<float> grads = room_.gradients(opened);
  fill(grads);
  room_.store(grads, opened);
  room_.clear();
  optimizer_.reduce(std::move(opened));
}

void sharded_gpt::forward_blocks(std::span<const token> inputs, std::size_t length) {
  with_weights(units_.outer, [&](const auto& weights) { model_.embed(weights, inputs, length); });
  for (std::size_t layer = 0; layer < units_.blocks.size(); ++layer) {
    with_weights(units_.blocks[layer],
                 [&](const auto& weights) { model_.forward_block(layer, weights); });
  }
}

void sharded_gpt::forward(std::span<const token> inputs, std::size_t length) {
  forward_blocks(inputs, length);
  with_weights(units_.outer, [&](const auto& weights) { model_.predict(weights); });
}

double sharded_gpt::accumulate_gradients(const batch& tokens) {
  forward_blocks(tokens.inputs, tokens.length);
  double loss = 0;
  with_weights(units_.outer, [&](const auto& weights) {
    model_.predict(weights);
    loss = model_.loss(tokens.targets);
    model_.backward_loss(weights, tokens.targets, optimizer_.loss_scale());
  });
  for (std::size_t layer = units_.blocks.size(); layer-- > 0;) {
    with_weights(units_.blocks[layer], [&](const auto& weights) {
      with_gradients(units_.blocks[layer],
                     [&](const auto& grads) { model_.backward_block(layer, weights, grads); });
    });
  }
  // wte is tied: its gradient is whole only now, after its second use.
  with_gradients(units_.outer,
                 [&](const auto& grads) { model_.backward_outer(grads, tokens.inputs); });
  return loss;
}

ss::step_report sharded_gpt::step(std::size_t micro_batches) {
  return optimizer_.step({.grad_scale = 1.0 / static_cast<double>(micro_batches)});
}

double sharded_gpt::loss(const batch& tokens) {
  forward(tokens.inputs, tokens.length);
  return model_.loss(tokens.targets);
}

std::vector<float> sharded_gpt::next_log_probabilities(std::span<const token> sequence) {
  forward(sequence, sequence.size());
  return model_.next_log_probabilities();
}

std::string sharded_gpt::weights_hash() {
  std::uint64_t hash = 0xcbf29ce484222325U;
  std::vector<float> buffer(16384);
  for (const ss::tensor_id tensor : units_.layout.tensors()) {
    const std::size_t size = units_.layout.tensor(tensor).size();
    for (std::size_t first = 0; first < size; first += buffer.size()) {
      const auto values = std::span{buffer}.first(std::min(buffer.size(), size - first));
      optimizer_.read(tensor, first, values);
      for (const float value : values) {
        for (const unsigned shift : {0U, 8U, 16U, 24U}) {
          hash ^= (std::bit_cast<std::uint32_t>(value) >> shift) & 0xffU;
          hash *= 0x100000001b3U;
        }
      }
    }
  }
  std::ostringstream digits;
  digits << std::hex << std::setfill('0') << std::setw(16) << hash;
  return digits.str();
}

}  // namespace train_gpt
