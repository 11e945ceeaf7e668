// The forward and backward passes of `gpt`, for the files that instantiate it.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "model/architecture.hpp"
#include "model/attention.hpp"
#include "model/gpt.hpp"
#include "model/layers.hpp"

namespace train_gpt {

template <class T>
weight_and_bias<T> layer_at(const unit_spans<T>& unit, std::size_t position) {
  return {unit[position], unit[position + 1]};
}

/// Calls `visit(first, count)` for each slice of the vocabulary. Given all of a large `wte` in one
/// product, Eigen would make a packed copy of most of it.
template <class Visit>
void for_each_slice(Eigen::Index vocabulary, Visit visit) {
  constexpr Eigen::Index slice = 512;
  for (Eigen::Index first = 0; first < vocabulary; first += slice) {
    visit(first, std::min(slice, vocabulary - first));
  }
}

template <std::floating_point Real>
struct gpt<Real>::activations {
  struct block_layers {
    layer_norm<Real> ln_1;
    linear<Real> attn_c_attn;
    causal_attention<Real> attention;
    linear<Real> attn_c_proj;
    layer_norm<Real> ln_2;
    linear<Real> mlp_c_fc;
    gelu<Real> activation;
    linear<Real> mlp_c_proj;
  };

  Eigen::Index length = 0;
  matrix<Real> x;   ///< The residual stream, as far as the forward pass has come.
  matrix<Real> dx;  ///< Its gradient, as far as the backward pass has come.
  std::vector<block_layers> blocks;
  layer_norm<Real> ln_f;
  matrix<Real> features;  ///< The output of ln_f.
  std::vector<Real> ln_f_weight_grad;
  std::vector<Real> ln_f_bias_grad;
  /// Log-probabilities, which `backward_loss` turns into dlogits in place: nothing else is as
  /// large.
  matrix<Real> scores;
};

template <std::floating_point Real>
gpt<Real>::gpt(const gpt_config& config)
    : config_(config), saved_(std::make_unique<activations>()) {
  saved_->blocks.resize(config.layers);
}

template <std::floating_point Real>
gpt<Real>::~gpt() = default;

/// x = wte[token] + wpe[position]
template <std::floating_point Real>
void gpt<Real>::embed(const weights& outer_weights, std::span<const token> inputs,
                      std::size_t length) {
  const auto width = static_cast<Eigen::Index>(config_.width);
  const auto wte = as_matrix(outer_weights[outer::wte], width);
  const auto wpe = as_matrix(outer_weights[outer::wpe], width);
  saved_->length = static_cast<Eigen::Index>(length);
  saved_->x.resize(std::ssize(inputs), width);
  for (Eigen::Index row = 0; const token input : inputs) {
    saved_->x.row(row) = wte.row(input) + wpe.row(row % saved_->length);
    ++row;
  }
}

/// x += attention(ln_1(x)), then x += mlp(ln_2(x))
template <std::floating_point Real>
void gpt<Real>::forward_block(std::size_t layer, const weights& block_weights) {
  const auto w = [&](std::size_t position) { return layer_at(block_weights, position); };
  auto& layers = saved_->blocks[layer];
  matrix<Real>& x = saved_->x;

  matrix<Real> h = layers.ln_1.forward(w(block::ln_1), x);
  h = layers.attn_c_attn.forward(w(block::attn_c_attn), std::move(h));
  h = layers.attention.forward(std::move(h), saved_->length,
                               static_cast<Eigen::Index>(config_.heads));
  x += layers.attn_c_proj.forward(w(block::attn_c_proj), std::move(h));

  h = layers.ln_2.forward(w(block::ln_2), x);
  h = layers.mlp_c_fc.forward(w(block::mlp_c_fc), std::move(h));
  h = layers.activation.forward(std::move(h));
  x += layers.mlp_c_proj.forward(w(block::mlp_c_proj), std::move(h));
}

template <std::floating_point Real>
void gpt<Real>::backward_block(std::size_t layer, const weights& block_weights,
                               const gradients& block_grads) {
  const auto w = [&](std::size_t position) { return layer_at(block_weights, position); };
  const auto dw = [&](std::size_t position) { return layer_at(block_grads, position); };
  const auto& layers = saved_->blocks[layer];
  matrix<Real>& dx = saved_->dx;

  matrix<Real> dh = layers.mlp_c_proj.backward(w(block::mlp_c_proj), dw(block::mlp_c_proj), dx);
  dh = layers.activation.backward(std::move(dh));
  dh = layers.mlp_c_fc.backward(w(block::mlp_c_fc), dw(block::mlp_c_fc), dh);
  dx += layers.ln_2.backward(w(block::ln_2), dw(block::ln_2), std::move(dh));

  dh = layers.attn_c_proj.backward(w(block::attn_c_proj), dw(block::attn_c_proj), dx);
  dh = layers.attention.backward(dh);
  dh = layers.attn_c_attn.backward(w(block::attn_c_attn), dw(block::attn_c_attn), dh);
  dx += layers.ln_1.backward(w(block::ln_1), dw(block::ln_1), std::move(dh));
}

/// scores = log(softmax(ln_f(x) wte'))
template <std::floating_point Real>
void gpt<Real>::predict(const weights& outer_weights) {
  const auto wte = as_matrix(outer_weights[outer::wte], saved_->x.cols());
  saved_->features = saved_->ln_f.forward(layer_at(outer_weights, outer::ln_f), saved_->x);
  saved_->scores.resize(saved_->x.rows(), wte.rows());
  for_each_slice(wte.rows(), [&](Eigen::Index first, Eigen::Index count) {
    saved_->scores.middleCols(first, count).noalias() =
        saved_->features * wte.middleRows(first, count).transpose();
  });
  for (Eigen::Index row = 0; row < saved_->x.rows(); ++row) {
    auto logits = saved_->scores.row(row).array();
    logits -= logits.maxCoeff();
    logits -= std::log(logits.exp().sum());
  }
}

template <std::floating_point Real>
std::vector<Real> gpt<Real>::next_log_probabilities() const {
  const auto last = saved_->scores.row(saved_->scores.rows() - 1);
  return {last.begin(), last.end()};
}

template <std::floating_point Real>
double gpt<Real>::loss(std::span<const token> targets) const {
  double sum = 0;
  for (Eigen::Index row = 0; const token target : targets) {
    sum -= static_cast<double>(saved_->scores(row++, target));
  }
  return sum / static_cast<double>(targets.size());
}

/// dlogits = (probabilities - one_hot(target)) * loss_scale / tokens
template <std::floating_point Real>
void gpt<Real>::backward_loss(const weights& outer_weights, std::span<const token> targets,
                              double loss_scale) {
  matrix<Real>& dlogits = saved_->scores;
  dlogits = dlogits.array().exp();
  for (Eigen::Index row = 0; const token target : targets) {
    dlogits(row++, target) -= 1;
  }
  dlogits *= static_cast<Real>(loss_scale / static_cast<double>(targets.size()));

  const auto wte = as_matrix(outer_weights[outer::wte], saved_->features.cols());
  saved_->ln_f_weight_grad.assign(config_.width, 0);
  saved_->ln_f_bias_grad.assign(config_.width, 0);
  saved_->dx =
      saved_->ln_f.backward(layer_at(outer_weights, outer::ln_f),
                            {saved_->ln_f_weight_grad, saved_->ln_f_bias_grad}, dlogits * wte);
}

template <std::floating_point Real>
void gpt<Real>::backward_outer(const gradients& outer_grads, std::span<const token> inputs) {
  const matrix<Real>& dx = saved_->dx;
  const weight_and_bias<Real> dln_f = layer_at(outer_grads, outer::ln_f);
  as_matrix(dln_f.weight, dx.cols()) += as_row<Real>(saved_->ln_f_weight_grad);
  as_matrix(dln_f.bias, dx.cols()) += as_row<Real>(saved_->ln_f_bias_grad);

  auto dwte = as_matrix(outer_grads[outer::wte], dx.cols());
  auto dwpe = as_matrix(outer_grads[outer::wpe], dx.cols());
  for_each_slice(dwte.rows(), [&](Eigen::Index first, Eigen::Index count) {
    dwte.middleRows(first, count).noalias() +=
        saved_->scores.middleCols(first, count).transpose() * saved_->features;
  });
  for (Eigen::Index row = 0; const token input : inputs) {
    dwte.row(input) += dx.row(row);
    dwpe.row(row % saved_->length) += dx.row(row);
    ++row;
  }
}

}  // namespace train_gpt
