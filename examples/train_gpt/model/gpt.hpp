// GPT-2, one unit at a time. The model owns activations and no weights: each call is lent the unit
// that it needs, which is what lets ZeRO stage 3 gather a unit and drop it again.
//
// Eigen stays behind this header, in gpt_definition.hpp, so that only one file of the model sees
// it and that file can have its own instruction set.
#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "model/architecture.hpp"

namespace train_gpt {

/// A pass is `embed`, `forward_block` for each layer, `predict` and `loss`; then the backward calls
/// in the order below, with the layers reversed. Gradients are added to what the caller passes.
template <std::floating_point Real>
class gpt {
 public:
  using weights = unit_spans<const Real>;
  using gradients = unit_spans<Real>;

  explicit gpt(const gpt_config& config);
  gpt(const gpt&) = delete;
  gpt(gpt&&) = delete;
  gpt& operator=(const gpt&) = delete;
  gpt& operator=(gpt&&) = delete;
  ~gpt();

  /// `inputs` holds one or more sequences of `length` tokens, which is at most the context.
  void embed(const weights& outer_weights, std::span<const token> inputs, std::size_t length);
  void forward_block(std::size_t layer, const weights& block_weights);
  void predict(const weights& outer_weights);

  /// The log-probability of each token coming after the last input.
  [[nodiscard]] std::vector<Real> next_log_probabilities() const;

  /// Mean cross-entropy in nats, where `targets` holds the token that follows each input.
  [[nodiscard]] double loss(std::span<const token> targets) const;

  /// Starts the backward pass of `loss_scale * loss(targets)`, and uses up the predictions.
  void backward_loss(const weights& outer_weights, std::span<const token> targets,
                     double loss_scale);
  void backward_block(std::size_t layer, const weights& block_weights,
                      const gradients& block_grads);
  /// All of the outer unit's gradients come here, those of the output layer too, so that they need
  /// no room while the blocks' do.
  void backward_outer(const gradients& outer_grads, std::span<const token> inputs);

 private:
  struct activations;

  gpt_config config_;
  std::unique_ptr<activations> saved_;
};

extern template class gpt<float>;

}  // namespace train_gpt
