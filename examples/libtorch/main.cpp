// Fits a libtorch layer to a linear map with the fused Lion, under one of libtorch's schedulers.

#include <iostream>
#include <vector>

#include <torch/nn/modules/linear.h>
#include <torch/optim/schedulers/step_lr.h>

#include <shardstep/interop/libtorch.hpp>

namespace ss = shardstep;

int main() {
  at::manual_seed(1);
  const torch::Tensor x = torch::randn({256, 16});
  const torch::Tensor y = x.matmul(torch::rand({16, 4})) + 0.5;
  torch::nn::Linear model(16, 4);

  // The weight gets the optimizer's rule, and the bias the same rule without decay.
  ss::torch_optimizer<ss::lion> optimizer(std::vector{model->weight},
                                          {.lr = 2e-2, .weight_decay = 1e-3});
  optimizer.add_param_group({model->bias}, [](ss::lion& rule) { rule.weight_decay = 0; });
  torch::optim::StepLR schedule(optimizer, /*step_size=*/100, /*gamma=*/0.5);

  torch::Tensor loss;
  for (int t = 1; t <= 1000; ++t) {
    optimizer.zero_grad();
    loss = torch::mse_loss(model(x), y);
    loss.backward();
    optimizer.step();
    schedule.step();
  }
  std::cout << "loss " << loss.item<float>() << '\n';
  return loss.item<float>() < 1e-3F ? 0 : 1;
}
