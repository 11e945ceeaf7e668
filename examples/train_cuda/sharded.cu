// ZeRO on GPUs. The loop is the same at every stage and with any offload.

#include <utility>

#include <shardstep/cuda.cuh>

#include "mlp.hpp"
#include "training.hpp"

namespace ss = shardstep;

namespace train_cuda {
namespace {

using optimizer_type =
    ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero_stage, ss::cuda>;

ss::zero_options options_of(const settings& chosen) {
  return {.max_grad_norm = chosen.clip,
          .offload = {.states = chosen.offload != "none" ? ss::tier::host : ss::tier::device,
                      .weights = chosen.offload == "all" ? ss::tier::host : ss::tier::device},
          .replicas = chosen.replicas,
          .reduction = chosen.reduction == "native" ? ss::reduction_method::native
                                                    : ss::reduction_method::ordered};
}

/// Queues both passes. Gathers and reductions run beside them, on the optimizer's own stream.
void queue_passes(optimizer_type& optimizer, mlp& model) {
  const std::vector<ss::unit_id>& layers = optimizer.layout().units();
  model.draw_batch();
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    const auto weights = optimizer.gather(layers[layer]);
    model.forward(layer, weights[0], weights[1]);
  }
  model.compare_with_targets();
  for (std::size_t layer = layers.size(); layer-- > 0;) {
    const auto weights = optimizer.gather(layers[layer]);
    auto gradients = optimizer.gradients(layers[layer]);
    model.backward(layer, weights[0], gradients[0], gradients[1]);
    optimizer.reduce(std::move(gradients));
  }
}

std::vector<float> read_weights(optimizer_type& optimizer) {
  std::vector<float> all(optimizer.layout().parameters());
  std::span<float> rest{all};
  for (const ss::tensor_id tensor : optimizer.layout().tensors()) {
    const std::size_t size = optimizer.layout().tensor(tensor).size();
    optimizer.read(tensor, 0, rest.first(size));
    rest = rest.subspan(size);
  }
  return all;
}

}  // namespace

std::vector<float> train_sharded(const settings& chosen, ss::communicator_ref ranks,
                                 const observer& observe) {
  const auto stream = make_stream();
  mlp model(chosen, stream.get(), ranks.rank(), ranks.size());
  optimizer_type optimizer(layout_of(chosen), rule_of(chosen), ss::zero_stage(chosen.zero), ranks,
                           options_of(chosen), ss::cuda{.stream = stream.get()});
  optimizer.initialize([&](ss::tensor_id tensor, std::size_t first, std::span<float> values) {
    initial_values(chosen, tensor, first, values);
  });

  for (int step = 1; step <= chosen.steps; ++step) {
    queue_passes(optimizer, model);
    const ss::step_report report = optimizer.step();  // Waits for the gradients' norm.
    observe(step, model.loss(), report);
  }
  return read_weights(optimizer);
}

}  // namespace train_cuda
