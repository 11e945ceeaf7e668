// Times step() of libtorch's AdamW and of ours in turns, on GPT-2's tensors and 2 threads.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include <torch/optim/adamw.h>
#include <torch/version.h>

#include <shardstep/interop/libtorch.hpp>

#include "../cuda/gpt2.hpp"
#include "../timing.hpp"

namespace {

namespace ss = shardstep;

constexpr int threads = 2;
/// The first step allocates the states, and libtorch's next several take up to twice as long as its
/// later ones, while its temporaries touch memory for the first time.
constexpr int warm_up_rounds = 12;
constexpr int rounds = 15;

/// The same values from every call.
std::vector<at::Tensor> parameters_with_gradients(const ss::layout& layout) {
  at::manual_seed(1);
  std::vector<at::Tensor> parameters;
  for (const ss::tensor_id id : layout.tensors()) {
    const auto size = static_cast<std::int64_t>(layout.tensor(id).size());
    parameters.push_back(torch::empty({size}).uniform_(-0.05, 0.05).requires_grad_());
    parameters.back().mutable_grad() = torch::empty({size}).uniform_(-0.01, 0.01);
  }
  return parameters;
}

double largest_difference(const std::vector<at::Tensor>& a, const std::vector<at::Tensor>& b) {
  const torch::NoGradGuard no_grad;
  at::Tensor largest = torch::zeros({});
  for (std::size_t i = 0; i < a.size(); ++i) {
    largest = torch::maximum(largest, (a[i] - b[i]).abs().max());
  }
  return largest.item<double>();
}

}  // namespace

int main() {
  at::set_num_threads(threads);
  const ss::layout layout = bench::gpt2_layout();
  torch::optim::AdamW theirs(parameters_with_gradients(layout));
  ss::torch_optimizer<ss::adamw> adamw(parameters_with_gradients(layout));
  ss::torch_optimizer<ss::lion> lion(parameters_with_gradients(layout));

  std::vector<bench::contender> contenders{
      {"torch::optim::AdamW", layout.parameters(), [&] { theirs.step(); }},
      {"torch_optimizer<adamw>", layout.parameters(), [&] { adamw.step(); }},
      {"torch_optimizer<lion>", layout.parameters(), [&] { lion.step(); }}};
  for (int round = 0; round < warm_up_rounds; ++round) {
    for (const bench::contender& each : contenders) {
      each.run();
    }
  }
  for (int round = 0; round < rounds; ++round) {
    for (bench::contender& each : contenders) {
      each.sample();
    }
  }

  std::printf("libtorch %s, %zu parameters in %zu tensors, %d threads, %s\n\n", TORCH_VERSION,
              layout.parameters(), layout.tensors().size(), threads,
              std::string{ss::name_of(ss::cpu<>{}.active_isa())}.c_str());
  std::printf("| Optimizer | ms per step | times as fast |\n");
  for (const bench::contender& each : contenders) {
    std::printf("| %s | %.0f | %.2f |\n", each.name.c_str(),
                each.median() * static_cast<double>(each.parameters) / 1e6,
                contenders[0].time_relative_to(each));
  }
  const double difference =
      largest_difference(theirs.param_groups()[0].params(), adamw.param_groups()[0].params());
  std::printf("\nThe two AdamWs' weights differ by at most %.1e\n", difference);
  return difference < 1e-6 ? 0 : 1;
}
