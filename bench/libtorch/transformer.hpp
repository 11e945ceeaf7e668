#pragma once

// A GPT with tied embeddings. fsdp_rank.py has the same one, with the same random weights.

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include <torch/torch.h>

#include <shardstep/interop/libtorch_zero.hpp>

namespace bench {

namespace nn = torch::nn;

struct gpt_shape {
  std::int64_t layers;
  std::int64_t width;
  std::int64_t vocabulary;
  /// A rank's batch has so many sequences of this length.
  std::int64_t sequences;
  std::int64_t length;
};

class gpt_block : public nn::Module {
 public:
  explicit gpt_block(std::int64_t width)
      : attention_norm_(
            register_module("attention_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        qkv_(register_module("qkv", nn::Linear(width, 3 * width))),
        out_(register_module("out", nn::Linear(width, width))),
        mlp_norm_(register_module("mlp_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        up_(register_module("up", nn::Linear(width, 4 * width))),
        down_(register_module("down", nn::Linear(4 * width, width))) {}

  torch::Tensor forward(torch::Tensor x) {
    constexpr std::int64_t head_width = 64;
    const auto parts = qkv_(attention_norm_(x))
                           .unflatten(2, {3, -1, head_width})
                           .permute({2, 0, 3, 1, 4})
                           .unbind();
    const auto mixed =
        torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true);
    x = x + out_(mixed.transpose(1, 2).flatten(2));
    return x + down_(torch::gelu(up_(mlp_norm_(x))));
  }

 private:
  nn::LayerNorm attention_norm_;
  nn::Linear qkv_;
  nn::Linear out_;
  nn::LayerNorm mlp_norm_;
  nn::Linear up_;
  nn::Linear down_;
};

/// It is built without weights.
class gpt : public nn::Module {
 public:
  explicit gpt(const gpt_shape& shape)
      : tokens_(add("tokens", nn::Embedding(shape.vocabulary, shape.width))),
        positions_(add("positions", nn::Embedding(shape.length, shape.width))),
        layers_(register_module("layers", nn::ModuleList())),
        norm_(add("norm", nn::LayerNorm(nn::LayerNormOptions({shape.width})))) {
    for (std::int64_t i = 0; i < shape.layers; ++i) {
      layers_->push_back(shardstep::without_weights(std::make_shared<gpt_block>(shape.width)));
    }
  }

  static shardstep::module_options division() {
    const auto initialize = [](const std::string& name, torch::Tensor& values) {
      if (values.dim() == 2) {
        values.normal_(0, 0.02, at::detail::createCPUGenerator(seed_of(name)));
      } else if (name.ends_with("norm.weight")) {
        values.fill_(1);
      }
    };
    return {
        .blocks = {"layers.*"}, .outer = {"tokens", "positions", "norm"}, .initialize = initialize};
  }

  /// The loss of predicting each next token.
  torch::Tensor forward(const torch::Tensor& text) {
    const std::int64_t length = text.size(1) - 1;
    torch::Tensor x = tokens_(text.narrow(1, 0, length)) + positions_->weight;
    for (const auto& layer : *layers_) {
      x = shardstep::forward(layer->as<gpt_block>(), x);
    }
    const torch::Tensor logits = torch::linear(norm_(x), tokens_->weight);
    return nn::functional::cross_entropy(logits.flatten(0, 1), text.narrow(1, 1, length).flatten());
  }

 private:
  template <class Holder>
  Holder add(const std::string& name, Holder module) {
    return register_module(name, shardstep::without_weights(std::move(module)));
  }

  static std::uint64_t seed_of(const std::string& name) {
    std::uint32_t seed = 0;
    for (const unsigned char letter : name) {
      seed = (31 * seed) + letter;
    }
    return seed;
  }

  nn::Embedding tokens_;
  nn::Embedding positions_;
  nn::ModuleList layers_;
  nn::LayerNorm norm_;
};

}  // namespace bench
