// The two losses. Each is a sum, and not a mean: micro-batches have different numbers of labels, so
// a mean of their means would let the loss depend on how a step is divided among them.
#pragma once

#include <memory>

#include <torch/torch.h>

#include "data.hpp"
#include "model.hpp"

namespace finetune {

/// For each sequence, the log of the probability that the model gives to its labels.
inline Tensor log_likelihoods(const language_model& model, const sequences& batch) {
  const Tensor labelled = batch.labels != no_label;
  const Tensor logits = ss::forward(&model, batch.inputs, labelled);
  const Tensor of_labels =
      logits.log_softmax(1).gather(1, batch.labels.index({labelled}).unsqueeze(1));
  return torch::zeros(labelled.sizes()).masked_scatter(labelled, of_labels).sum(1);
}

/// The cross-entropy, summed over the labels.
inline Tensor supervised_loss(const language_model& model, const sequences& batch) {
  return -log_likelihoods(model, batch).sum();
}

/// Direct preference optimisation (Rafailov et al., 2023), summed over the pairs. An answer's
/// reward is how much likelier the model finds it than the reference does, and the loss falls as
/// the chosen answer's reward outgrows the rejected one's.
inline Tensor dpo_loss(const language_model& model, const language_model& reference,
                       const sequences& pairs, double beta) {
  const Tensor before = [&] {
    const torch::NoGradGuard no_grad;
    return log_likelihoods(reference, pairs);
  }();
  const Tensor rewards = beta * (log_likelihoods(model, pairs) - before).view({-1, 2});
  return -torch::log_sigmoid(rewards.select(1, 0) - rewards.select(1, 1)).sum();
}

}  // namespace finetune
