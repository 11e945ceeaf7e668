// A libtorch transformer with tied embeddings learns to count. before.cpp trains it in one process,
// and after.cpp under ZeRO-3 on MPI; `diff before.cpp after.cpp` shows all that this takes.

#include <cstdint>
#include <iostream>
#include <memory>

#include <torch/torch.h>

#include <shardstep/interop/libtorch_zero.hpp>
#include <shardstep/mpi.hpp>

namespace {

namespace nn = torch::nn;
namespace ss = shardstep;

constexpr std::int64_t vocabulary = 100;
constexpr std::int64_t length = 16;
constexpr std::int64_t width = 64;
constexpr std::int64_t heads = 4;

nn::LayerNorm layer_norm() { return nn::LayerNorm(nn::LayerNormOptions({width})); }

struct block : nn::Module {
  nn::LayerNorm attention_norm = register_module("attention_norm", layer_norm());
  nn::Linear qkv = register_module("qkv", nn::Linear(width, 3 * width));
  nn::Linear out = register_module("out", nn::Linear(width, width));
  nn::LayerNorm mlp_norm = register_module("mlp_norm", layer_norm());
  nn::Linear up = register_module("up", nn::Linear(width, 4 * width));
  nn::Linear down = register_module("down", nn::Linear(4 * width, width));

  torch::Tensor forward(torch::Tensor x) {
    const auto parts = qkv(attention_norm(x)).unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4});
    const auto mixed =
        torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true);
    x = x + out(mixed.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(mlp_norm(x))));
  }
};

struct language_model : nn::Module {
  nn::Embedding tokens = register_module("tokens", nn::Embedding(vocabulary, width));
  nn::Embedding positions = register_module("positions", nn::Embedding(length, width));
  nn::ModuleList layers = register_module("layers", nn::ModuleList());
  nn::LayerNorm norm = register_module("norm", layer_norm());

  language_model() {
    nn::init::normal_(tokens->weight, 0, 0.1);
    nn::init::normal_(positions->weight, 0, 0.1);
    for (int i = 0; i < 4; ++i) {
      layers->push_back(std::make_shared<block>());
    }
  }

  /// The loss of predicting each next token. The head is the embedding.
  torch::Tensor forward(const torch::Tensor& text) {
    torch::Tensor x = tokens(text.narrow(1, 0, length)) + positions->weight;
    for (const auto& layer : *layers) {
      x = ss::forward(layer->as<block>(), x);
    }
    const torch::Tensor logits = torch::linear(norm(x), tokens->weight);
    return nn::functional::cross_entropy(logits.flatten(0, 1), text.narrow(1, 1, length).flatten());
  }
};

torch::Tensor next_batch() {
  return (torch::randint(vocabulary, {12, 1}) + torch::arange(length + 1)) % vocabulary;
}

void train(ss::mpi_communicator& ranks) {
  torch::manual_seed(1);
  const auto model = std::make_shared<language_model>();
  ss::sharded_module<ss::sharded_optimizer<ss::adamw, ss::precision::fp32, ss::zero<3>>> optimizer(
      model, {.blocks = {"layers.*"}, .outer = {"tokens", "positions", "norm"}},
      ss::adamw{.lr = 1e-3}, ranks);

  for (int step = 1; step <= 30; ++step) {
    const torch::Tensor text = next_batch().tensor_split(ranks.size()).at(ranks.rank());
    optimizer.backward(ss::forward(model, text));
    optimizer.step();

    const torch::NoGradGuard no_grad;
    const auto loss = ss::forward(model, next_batch()).item<float>();
    if (step % 5 == 0 && ranks.rank() == 0) {
      std::cout << "step " << step << " loss " << std::fixed << loss << '\n';
    }
  }
}

}  // namespace

int main() { ss::run_mpi(train); }
