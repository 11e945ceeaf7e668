#include "sharded_gpt.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iomanip>
#include <optional>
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

/// By default the optimizer has room to prefetch its largest unit. A real vocabulary makes the
/// outer unit several blocks large, so then only blocks are prefetched.
std::optional<std::size_t> prefetch_bytes(const settings& run) {
  const std::size_t block = describe_block(run.model, 0).size();
  if (describe_outer(run.model).size() < 2 * block) {
    return std::nullopt;
  }
  const std::size_t weight_bytes = run.precision == "fp32" ? 4 : 2;
  return (block + (block / 2)) *
         weight_bytes;  // Padding needs more than one, and two would be waste.
}

ss::zero_options options_of(const settings& run) {
  const ss::tier where = run.offload == "nvme" ? ss::tier::disk : ss::tier::device;
  return {.max_grad_norm = 1.0,
          .max_micro_batches = static_cast<int>(run.accumulate),
          .max_gathered_units = 1,
          .max_open_gradients = 1,
          .overlap = !run.no_overlap,
          .prefetch_bytes = prefetch_bytes(run),
          .buckets = {.largest_resident_unit = 0},  // Even a toy model is really sharded.
          .offload = ss::offload_options::to(where, ss::zero_stage{run.zero}, run.offload_dir),
          .budget = {.host = run.memory_budget}};
}

}  // namespace

double peak_rate(const settings& run) {
  const auto rate_of = [](const auto& rule) { return rule.lr; };
  const double from_scratch = std::visit(rate_of, rule_named(run.optimizer));
  // Steps of that size would undo what a pretrained model knows.
  return run.lr.value_or(run.model_dir.empty() ? from_scratch : from_scratch / 30);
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
