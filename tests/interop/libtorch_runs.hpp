#pragma once

// The same training run under ZeRO and under libtorch's own AdamW.

#include <cstddef>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include <shardstep/shardstep.hpp>

#include "interop/libtorch_models.hpp"
#include "interop/libtorch_support.hpp"

namespace test {

using sharded = shardstep::sharded_module<shardstep::any_optimizer<>>;
using model_ptr = std::shared_ptr<trainee>;
using model_maker = std::function<model_ptr()>;

/// Biases and gains are in the second group, and all else in the first.
inline bool is_in_second_group(const std::string& name) {
  return name.ends_with("bias") || name.ends_with("norm.weight");
}
inline constexpr shardstep::adamw matrix_rule{.lr = 3e-3, .weight_decay = 0.1};
inline constexpr shardstep::adamw vector_rule{.lr = 1e-3, .beta1 = 0.8, .weight_decay = 0};

struct job {
  int stage = 3;
  int ranks = 2;
  int steps = 30;
  shardstep::precision_id precision = shardstep::precision_id::fp32;
  /// With poison, and with every unit sharded however small it is.
  shardstep::zero_options options{.max_grad_norm = 1.0,
                                  .buckets = {.largest_resident_unit = 0},
                                  .skip_unused = true,
                                  .poison_released = true};
};

struct outcome {
  /// Each step's mean loss, and after every fifth step the loss on other data.
  std::vector<double> losses;
  std::vector<double> gradient_norms;
  tensors weights;
};

inline sharded wrap(const model_ptr& model, const job& asked, shardstep::communicator_ref ranks) {
  shardstep::module_options division = model->division;
  division.describe = [](shardstep::tensor_spec& spec) {
    spec.group = is_in_second_group(spec.name) ? 1 : 0;
  };
  return {model,
          division,
          std::vector<shardstep::any_rule>{matrix_rule, vector_rule},
          asked.precision,
          shardstep::zero_stage{asked.stage},
          ranks,
          asked.options,
          shardstep::cpu<>{.threads = 1}};
}

inline double evaluate(const model_ptr& model) {
  const at::NoGradGuard no_grad;
  return shardstep::forward(model, 1000, 0).item<double>();
}

/// Collective. Goes on from the optimizer's step count to the job's last step.
inline outcome train_on(sharded& optimizer, const model_ptr& model, const job& asked,
                        shardstep::communicator_ref ranks) {
  outcome found;
  const int micro_batches = asked.options.max_micro_batches;
  for (auto step = static_cast<int>(optimizer->step_count()) + 1; step <= asked.steps; ++step) {
    double own = 0;
    for (int k = 0; k < micro_batches; ++k) {
      const at::Tensor loss = shardstep::forward(model, step, (k * ranks.size()) + ranks.rank());
      optimizer.backward(loss);
      own += loss.item<double>() / micro_batches;
    }
    found.gradient_norms.push_back(optimizer.step({.grad_scale = 1.0 / micro_batches}).grad_norm);
    const std::vector<double> all = shardstep::gather_values(ranks, own);
    found.losses.push_back(std::reduce(all.begin(), all.end()) / ranks.size());
    if (step % 5 == 0) {
      found.losses.push_back(evaluate(model));
    }
  }
  for (const auto& each : model->named_parameters()) {
    found.weights.push_back(optimizer.read(each.key()));
  }
  return found;
}

inline outcome train_sharded(const model_maker& make, const job& asked) {
  outcome found;
  shardstep::run_ranks(asked.ranks, [&](shardstep::thread_communicator& ranks) {
    at::set_num_threads(1);
    const model_ptr model = make();
    sharded optimizer = wrap(model, asked, ranks);
    const outcome own = train_on(optimizer, model, asked, ranks);
    if (ranks.rank() == 0) {
      found = own;
    }
  });
  return found;
}

inline outcome train_unsharded(const model_ptr& model, const job& asked) {
  at::set_num_threads(1);
  tensors matrices;
  tensors vectors;
  for (const auto& each : model->named_parameters()) {
    (is_in_second_group(each.key()) ? vectors : matrices).push_back(each.value());
  }
  const auto options_of = [](const shardstep::adamw& rule) {
    return std::make_unique<torch::optim::AdamWOptions>(torch::optim::AdamWOptions(rule.lr)
                                                            .betas({rule.beta1, rule.beta2})
                                                            .weight_decay(rule.weight_decay));
  };
  torch::optim::AdamW optimizer(
      groups{{matrices, options_of(matrix_rule)}, {vectors, options_of(vector_rule)}});

  outcome found{.losses = {}, .gradient_norms = {}, .weights = model->parameters()};
  const int parts = asked.ranks * asked.options.max_micro_batches;
  for (int step = 1; step <= asked.steps; ++step) {
    optimizer.zero_grad();
    found.losses.push_back(0);
    for (int part = 0; part < parts; ++part) {
      const at::Tensor loss = model->forward(step, part) / parts;
      loss.backward();
      found.losses.back() += loss.item<double>();
    }
    found.gradient_norms.push_back(
        nn::utils::clip_grad_norm_(found.weights, asked.options.max_grad_norm));
    optimizer.step();
    if (step % 5 == 0) {
      found.losses.push_back(evaluate(model));
    }
  }
  return found;
}

/// It is NaN if any value is.
inline double largest_difference(const std::vector<double>& a, const std::vector<double>& b) {
  return (torch::tensor(a, at::kDouble) - torch::tensor(b, at::kDouble)).abs().max().item<double>();
}

inline void check_alike(const outcome& ours, const outcome& theirs) {
  CHECK(largest_difference(ours.losses, theirs.losses) <= 1e-5);
  CHECK(largest_difference(ours.gradient_norms, theirs.gradient_norms) <= 1e-4);
  CHECK(differences(ours.weights, theirs.weights, 1e-5) == 0);
}

}  // namespace test
