// Does not compile: see expect_errors.cmake.

#include <span>

#include <shardstep/steps.hpp>

namespace ss = shardstep;

void mistakes(std::span<float> f, std::span<ss::moment_block> blocks) {
  const ss::cpu<> device;
  const ss::step_context first{.step = 1};

  // error: wrong number of states
  ss::step(device, ss::sgd{}, first, f, f, f);
  // error: moment_block is for Adam
  ss::step(device, ss::momentum_sgd{}, first, f, f, blocks);

  const ss::sparse_gradient sparse{std::span<int>{}, f, 4};
  // error: sparse_adam takes a sparse_gradient
  ss::step(device, ss::sparse_adam{}, first, f, f, f, f);
  // error: step a sparse_gradient with sparse_adam, adagrad or sgd
  ss::step(device, ss::adam{}, first, f, sparse, f, f);
  // error: wrong number of states
  ss::step(device, ss::sparse_adam{}, first, f, sparse, f);
}
