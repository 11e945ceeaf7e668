// Llama and Qwen3. The modules have the names that transformers gives them, so a parameter's name
// is also its name in a file. Only `without_weights` and `ss::forward` have to do with ZeRO.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include <torch/torch.h>

#include <shardstep/interop/libtorch_zero.hpp>

#include "architecture.hpp"

namespace finetune {

namespace nn = torch::nn;
namespace ss = shardstep;
using torch::Tensor;

/// Registers a new child whose parameters have shapes but no memory. The model is thus an empty
/// shell, until each rank reads its own slice of the weights from the file.
template <class Module, class... Arguments>
std::shared_ptr<Module> add(nn::Module* parent, const std::string& name,
                            const Arguments&... arguments) {
  return parent->register_module(name, ss::without_weights(std::make_shared<Module>(arguments...)));
}

/// libtorch's own Linear would spend time and memory on random weights that nobody reads.
struct linear : nn::Module {
  Tensor weight;
  std::function<Tensor(const Tensor&)> side_path;  ///< LoRA puts its correction here.

  linear(std::int64_t inputs, std::int64_t outputs)
      : weight(register_parameter("weight", torch::empty({outputs, inputs}))) {}

  [[nodiscard]] Tensor forward(const Tensor& x) const {
    return side_path ? torch::linear(x, weight) + side_path(x) : torch::linear(x, weight);
  }
};

struct rms_norm : nn::Module {
  Tensor weight;
  double epsilon;

  rms_norm(std::int64_t width, const architecture& shape)
      : weight(register_parameter("weight", torch::empty({width}))), epsilon(shape.norm_epsilon) {}

  [[nodiscard]] Tensor forward(const Tensor& x) const {
    const Tensor exact = x.to(torch::kFloat);  // Squares would overflow fp16.
    return weight * (exact * torch::rsqrt(exact.square().mean(-1, true) + epsilon)).type_as(x);
  }
};

/// Rotary position embedding: each head's elements i and i + d/2 turn together, as a point in a
/// plane. The product of a query and a key then depends on their distance, not on their positions.
struct rotation {
  Tensor cos;
  Tensor sin;

  [[nodiscard]] Tensor operator()(const Tensor& heads) const {
    const auto half = heads.chunk(2, -1);
    return torch::cat({half[0] * cos - half[1] * sin, half[1] * cos + half[0] * sin}, -1);
  }
};

struct attention : nn::Module {
  std::int64_t head_width;
  std::shared_ptr<linear> query, key, value, out;
  std::shared_ptr<rms_norm> query_norm, key_norm;

  explicit attention(const architecture& shape)
      : head_width(shape.head_width),
        query(add<linear>(this, "q_proj", shape.width, shape.heads * head_width)),
        key(add<linear>(this, "k_proj", shape.width, shape.key_heads * head_width)),
        value(add<linear>(this, "v_proj", shape.width, shape.key_heads * head_width)),
        out(add<linear>(this, "o_proj", shape.heads * head_width, shape.width)) {
    if (shape.norms_heads) {
      query_norm = add<rms_norm>(this, "q_norm", head_width, shape);
      key_norm = add<rms_norm>(this, "k_norm", head_width, shape);
    }
  }

  [[nodiscard]] Tensor forward(const Tensor& x, const rotation& rotate) const {
    // The result is [sequence, head, position, element].
    const auto heads = [&](const linear& projection, const rms_norm* norm) {
      const Tensor split = projection.forward(x).unflatten(2, {-1, head_width}).transpose(1, 2);
      return norm != nullptr ? norm->forward(split) : split;
    };
    const Tensor q = rotate(heads(*query, query_norm.get()));
    const Tensor k = rotate(heads(*key, key_norm.get()));
    const Tensor mixed = torch::scaled_dot_product_attention(
        q, k, heads(*value, nullptr), /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true,
        /*scale=*/{}, /*enable_gqa=*/true);
    return out->forward(mixed.transpose(1, 2).flatten(2));
  }
};

struct gated_mlp : nn::Module {
  std::shared_ptr<linear> gate, up, down;

  explicit gated_mlp(const architecture& shape)
      : gate(add<linear>(this, "gate_proj", shape.width, shape.mlp_width)),
        up(add<linear>(this, "up_proj", shape.width, shape.mlp_width)),
        down(add<linear>(this, "down_proj", shape.mlp_width, shape.width)) {}

  [[nodiscard]] Tensor forward(const Tensor& x) const {
    return down->forward(torch::silu(gate->forward(x)) * up->forward(x));
  }
};

struct decoder_layer : nn::Module {
  std::shared_ptr<rms_norm> attention_norm, mlp_norm;
  std::shared_ptr<attention> attend;
  std::shared_ptr<gated_mlp> mlp;

  explicit decoder_layer(const architecture& shape)
      : attention_norm(add<rms_norm>(this, "input_layernorm", shape.width, shape)),
        mlp_norm(add<rms_norm>(this, "post_attention_layernorm", shape.width, shape)),
        attend(add<attention>(this, "self_attn", shape)),
        mlp(add<gated_mlp>(this, "mlp", shape)) {}

  [[nodiscard]] Tensor forward(const Tensor& x, const rotation& rotate) const {
    const Tensor y = x + attend->forward(attention_norm->forward(x), rotate);
    return y + mlp->forward(mlp_norm->forward(y));
  }
};

struct language_model : nn::Module {
  Tensor frequencies;  ///< It is not registered, so it stays out of files, and in fp32.
  std::int64_t padding_token;
  std::shared_ptr<linear> embedding, head;
  nn::ModuleList layers;
  std::shared_ptr<rms_norm> norm;

  explicit language_model(const architecture& shape)
      : frequencies(shape.frequencies), padding_token(shape.padding_token) {
    nn::Module* body = add<nn::Module>(this, "model").get();
    embedding = add<linear>(body, "embed_tokens", shape.width, shape.vocabulary);
    body->register_module("layers", layers);
    for (std::int64_t i = 0; i < shape.layers; ++i) {
      layers->push_back(std::make_shared<decoder_layer>(shape));
    }
    norm = add<rms_norm>(body, "norm", shape.width, shape);
    head =
        shape.ties_head ? embedding : add<linear>(this, "lm_head", shape.width, shape.vocabulary);
  }

  /// Each layer is gathered only for its own call, and the rest for the whole pass.
  [[nodiscard]] ss::module_options division() const {
    ss::module_options options{.blocks = {"model.layers.*"},
                               .outer = {"model.embed_tokens", "model.norm"}};
    if (head != embedding) {
      options.outer.emplace_back("lm_head");
    }
    return options;
  }

  /// Takes [sequence, position], and returns a row of fp32 logits for each position that is
  /// `wanted`. Logits are the largest activations by far, and a prompt needs none.
  [[nodiscard]] Tensor forward(const Tensor& tokens, const Tensor& wanted) const {
    Tensor x = torch::embedding(embedding->weight, tokens, padding_token);
    const Tensor angles = torch::outer(torch::arange(tokens.size(1), torch::kFloat), frequencies);
    const rotation rotate{angles.cos().type_as(x), angles.sin().type_as(x)};
    for (const auto& layer : *layers) {
      x = ss::forward(layer->as<decoder_layer>(), x, rotate);
    }
    return head->forward(norm->forward(x.index({wanted}))).to(torch::kFloat);
  }
};

}  // namespace finetune
