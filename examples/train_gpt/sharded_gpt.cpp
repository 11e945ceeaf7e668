#include "sharded_gpt.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iomanip>
#include <sstream>
#include <utility>
#include <variant>

namespace train_gpt {
namespace {

/// Each rule, at a peak rate that trains the default model well.
ss::any_rule rule_named(const std::string& name) {
  if (name == "adam") {
    return ss::adam{.lr = 3e-3, .beta2 = 0.99};
  }
  if (name == "lion") {
    return ss::lion{.lr = 6e-4, .weight_decay = 0.5};
  }
  if (name == "adagrad") {
    return ss::adagrad{.lr = 1e-2};
  }
  return ss::adamw{.lr = 3e-3, .beta2 = 0.99, .weight_decay = 0.1};
}

ss::zero_options options_of(const settings& run) {
  const ss::tier where = run.offload == "nvme" ? ss::tier::disk : ss::tier::device;
  return {.max_grad_norm = 1.0,
          .max_micro_batches = static_cast<int>(run.accumulate),
          .max_gathered_units = 1,
          .max_open_gradients = 1,
          .buckets = {.largest_resident_unit = 0},  // Even a toy model is really sharded.
          .offload = ss::offload_options::to(where, ss::zero_stage{run.zero}, run.offload_dir),
          .budget = {.host = run.memory_budget}};
}

}  // namespace

double peak_rate(const settings& run) {
  const auto rate_of = [](const auto& rule) { return rule.lr; };
  return run.lr.value_or(std::visit(rate_of, rule_named(run.optimizer)));
}

gpt_layout::gpt_layout(const gpt_config& config) {
  const auto add = [this](const unit_description& unit) {
    std::vector<ss::tensor_spec> specs;
    for (const tensor_description& tensor : unit.tensors) {
      // Matrices decay; biases and LayerNorm's gains do not.
      const double decay_factor = tensor.shape.size() > 1 ? 1 : 0;
      specs.push_back({.name = tensor.name, .shape = tensor.shape, .decay_factor = decay_factor});
      tensors.push_back(tensor);
    }
    return layout.add_unit(unit.name, std::move(specs));
  };
  outer = add(describe_outer(config));
  for (std::size_t layer = 0; layer < config.layers; ++layer) {
    blocks.push_back(add(describe_block(config, layer)));
  }
}

sharded_gpt::sharded_gpt(const settings& run, ss::communicator_ref ranks, const ss::cpu<>& device)
    : units_(run.model),
      optimizer_(units_.layout, rule_named(run.optimizer), ss::parse_precision(run.precision),
                 ss::zero_stage{run.zero}, ranks, options_of(run), device),
      model_(run.model),
      outer_(describe_outer(run.model), device),
      block_(describe_block(run.model, 0), device) {
  optimizer_.initialize([&](ss::tensor_id id, std::size_t first, std::span<float> values) {
    const std::size_t tensor = ss::index_of(id);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = units_.tensors[tensor].initial_value(run.seed, tensor, first + i);
    }
  });
}

void sharded_gpt::forward(std::span<const token> inputs, std::size_t length) {
  outer_.load_weights(optimizer_.gather(units_.outer));
  model_.embed(outer_.weights, inputs, length);
  for (std::size_t layer = 0; layer < units_.blocks.size(); ++layer) {
    block_.load_weights(optimizer_.gather(units_.blocks[layer]));
    model_.forward_block(layer, block_.weights);
  }
  model_.predict(outer_.weights);
}

void sharded_gpt::backward(const batch& tokens) {
  model_.backward_loss(outer_.weights, outer_.grads, tokens.targets, optimizer_.loss_scale());
  for (std::size_t layer = units_.blocks.size(); layer-- > 0;) {
    block_.load_weights(optimizer_.gather(units_.blocks[layer]));
    model_.backward_block(layer, block_.weights, block_.grads);
    optimizer_.reduce(block_.move_grads_into(optimizer_.gradients(units_.blocks[layer])));
  }
  // wte is tied: its gradient is whole only now, after its second use.
  model_.backward_embed(outer_.grads, tokens.inputs);
  optimizer_.reduce(outer_.move_grads_into(optimizer_.gradients(units_.outer)));
}

double sharded_gpt::accumulate_gradients(const batch& tokens) {
  forward(tokens.inputs, tokens.length);
  backward(tokens);
  return model_.loss(tokens.targets);
}

ss::step_report sharded_gpt::step(double lr, std::size_t micro_batches) {
  optimizer_.set_lr(lr);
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
