#pragma once

// Models for the tests of `sharded_module`. Their weights and data come from generators of their
// own, because ranks that are threads share libtorch's.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include <torch/torch.h>

#include <shardstep/interop/libtorch_zero.hpp>

namespace test {

namespace nn = torch::nn;

inline at::Generator generator_for(const std::string& name) {
  return at::detail::createCPUGenerator(std::hash<std::string>{}(name));
}

/// The same values for the same name. Gains start near 1, and all else near 0.
inline void fill_by_name(const std::string& name, at::Tensor& values) {
  values.normal_(name.ends_with("norm.weight") ? 1 : 0, 0.2, generator_for(name));
}

/// A model with its data.
struct trainee : nn::Module {
  /// The loss on one part of a step's batch. Each rank and micro-batch has its own part.
  virtual at::Tensor forward(int step, int part) = 0;
  shardstep::module_options division;

 protected:
  void fill() {
    const at::NoGradGuard no_grad;
    for (auto& each : named_parameters()) {
      if (each.value().storage().nbytes() > 0) {
        fill_by_name(each.key(), each.value());
      }
    }
  }

  static at::Generator data_for(int step, int part) {
    return generator_for(std::to_string(step) + "/" + std::to_string(part));
  }
};

inline constexpr std::int64_t width = 16;

struct transformer_layer : nn::Module {
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({width})));
  // A bias of the keys would have a gradient of pure rounding noise, which Adam scales up.
  nn::Linear qkv =
      register_module("qkv", nn::Linear(nn::LinearOptions(width, 3 * width).bias(false)));
  nn::Linear up = register_module("up", nn::Linear(width, 2 * width));
  nn::Linear down = register_module("down", nn::Linear(2 * width, width));

  at::Tensor forward(at::Tensor x) {
    const auto parts = qkv(norm(x)).unsqueeze(1).chunk(3, -1);
    x = x + at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true).squeeze(1);
    return x + down(at::gelu(up(x)));
  }
};

/// It learns to count, and its head is its embedding.
struct transformer : trainee {
  static constexpr std::int64_t vocabulary = 37;
  static constexpr std::int64_t length = 8;

  nn::Embedding tokens = register_module("tokens", nn::Embedding(vocabulary, width));
  at::Tensor positions = register_parameter("positions", torch::empty({length, width}));
  nn::ModuleList layers = register_module("layers", nn::ModuleList());
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({width})));

  explicit transformer(bool has_layer_weights = true) {
    for (int i = 0; i < 4; ++i) {
      const auto layer = std::make_shared<transformer_layer>();
      layers->push_back(has_layer_weights ? layer : shardstep::without_weights(layer));
    }
    fill();
    division = {.blocks = {"layers.*"}, .outer = {"tokens", "positions", "norm"}};
  }

  [[nodiscard]] transformer_layer& layer(std::size_t i) { return layers->at<transformer_layer>(i); }

  at::Tensor forward(int step, int part) override {
    const at::Tensor first = torch::randint(vocabulary, {2, 1}, data_for(step, part));
    const at::Tensor text = (first + torch::arange(length)) % vocabulary;
    at::Tensor x = tokens(text) + positions;
    for (std::size_t i = 0; i < layers->size(); ++i) {
      x = shardstep::forward(&layer(i), x);
    }
    const at::Tensor logits = at::linear(norm(x), tokens->weight).to(at::kFloat);
    return at::cross_entropy_loss(logits.flatten(0, 1), (text.flatten() + 1) % vocabulary);
  }
};

/// Calls a layer without keeping its activations, and again in the backward pass.
struct recompute : torch::autograd::Function<recompute> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            nn::LinearImpl* layer) {
    context->save_for_backward({x});
    context->saved_data["layer"] = reinterpret_cast<std::int64_t>(layer);
    return layer->forward(x).tanh();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& upstream) {
    const at::AutoGradMode recording(true);
    const at::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* layer = reinterpret_cast<nn::LinearImpl*>(context->saved_data["layer"].toInt());
    layer->forward(x).tanh().backward(upstream[0]);
    return {x.grad(), {}};
  }
};

/// All that a transformer lacks; its forward pass says what each block is there for.
struct medley : trainee {
  nn::Sequential stem =
      register_module("stem", nn::Sequential(nn::Conv2d(nn::Conv2dOptions(2, 4, 3).bias(false)),
                                             nn::BatchNorm2d(4), nn::Flatten()));
  nn::Embedding table = register_module("table", nn::Embedding(5, width));
  nn::Linear frozen = add_linear("frozen");
  nn::Linear repeated = add_linear("repeated");
  nn::Linear left = add_linear("left");
  nn::Linear right = add_linear("right");
  nn::Linear recomputed = add_linear("recomputed");
  nn::Linear idle = add_linear("idle");
  at::Tensor gain = register_parameter("gain", torch::empty({width}));
  at::Tensor seldom = register_parameter("seldom", torch::empty({width}));
  /// If not, ranks call different blocks.
  bool calls_both_experts = true;

  medley() {
    fill();
    stem[0]->as<nn::Conv2d>()->weight.set_data(
        stem[0]->as<nn::Conv2d>()->weight.contiguous(at::MemoryFormat::ChannelsLast));
    for (const at::Tensor& parameter : {frozen->weight, frozen->bias, repeated->bias}) {
      parameter.set_requires_grad(false);
    }
    division = {
        .blocks = {"stem", "table", "frozen", "repeated", "left", "right", "recomputed", "idle"},
        .outer = {"gain", "seldom"}};
  }

  at::Tensor forward(int step, int part) override {
    using shardstep::forward;
    const at::Tensor images = torch::randn({6, 2, 4, 4}, data_for(step, part)).to(gain.dtype());
    at::Tensor x = forward(stem, images) + forward(table, torch::arange(6) % 4);
    // A result that is changed in place, and a block that is called on both sides of another.
    x = forward(repeated, forward(frozen, forward(repeated, x).tanh_())) * gain;
    // Ranks use different experts, and in every third step none uses the right one.
    const bool goes_left = part % 2 == 0 || step % 3 == 0;
    if (calls_both_experts) {
      const std::array results{forward(left, x), forward(right, x)};
      x = results.at(goes_left ? 0 : 1);
    } else {
      x = forward(goes_left ? left : right, x);
    }
    // Several results, of which the older goes to the loss by a way of its own.
    const auto [penalty, y] = shardstep::with_weights(recomputed, [&] {
      at::Tensor squares = recomputed->weight.square().mean();
      return std::tuple{std::move(squares), recompute::apply(x, recomputed.get())};
    });
    return (step % 2 == 0 ? y + seldom : y).square().mean() + penalty;
  }

 private:
  nn::Linear add_linear(const std::string& name) {
    return register_module(name, nn::Linear(width, width));
  }
};

}  // namespace test
