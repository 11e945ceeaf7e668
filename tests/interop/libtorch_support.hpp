#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <torch/optim/adamw.h>
#include <torch/serialize.h>

#include <shardstep/interop/libtorch.hpp>

#undef CHECK  // c10's logging has one of its own.
#include "support/catch.hpp"
#include "support/refusal.hpp"

namespace test {

using tensors = std::vector<at::Tensor>;
using groups = std::vector<torch::optim::OptimizerParamGroup>;

/// The same values from every call: enough for two threads, a tail, a scalar and nothing at all.
inline tensors make_parameters(at::ScalarType type = at::kFloat) {
  at::manual_seed(1);
  tensors made;
  for (const auto& shape : std::vector<std::vector<std::int64_t>>{{301, 257}, {13}, {}, {0, 4}}) {
    made.push_back(torch::randn(shape).to(type).requires_grad_());
  }
  return made;
}

/// Gives each parameter a new tensor as its gradient, which depends only on `seed`.
inline void set_gradients(const tensors& parameters, int seed) {
  at::manual_seed(100 + static_cast<std::uint64_t>(seed));
  for (const at::Tensor& parameter : parameters) {
    parameter.mutable_grad() = torch::randn(parameter.sizes()).to(parameter.dtype());
  }
}

inline void train(torch::optim::Optimizer& optimizer, const tensors& parameters, int from, int to) {
  for (int t = from; t <= to; ++t) {
    set_gradients(parameters, t);
    optimizer.step();
  }
}

/// How many elements differ by more than `tolerance`, or are NaN.
inline std::int64_t differences(const tensors& a, const tensors& b, double tolerance = 0) {
  std::int64_t count = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    count += (~((a[i] - b[i]).abs() <= tolerance)).sum().item<std::int64_t>();
  }
  return count;
}

/// The first parameter in a group with the optimizer's options, and the rest with `options`.
template <class Options>
groups two_groups(const tensors& parameters, const Options& options) {
  groups made;
  made.emplace_back(tensors{parameters.front()});
  made.emplace_back(tensors(parameters.begin() + 1, parameters.end()),
                    std::make_unique<Options>(options));
  return made;
}

}  // namespace test
