// Fits a matrix to a target three ways: in Eigen's fp32, in its bfloat16, and sharded over 2 ranks.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>
#include <utility>

#include <shardstep/comm/threads.hpp>
#include <shardstep/interop/eigen.hpp>
#include <shardstep/steps.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>

namespace {

namespace ss = shardstep;

constexpr std::int64_t steps = 200;
constexpr ss::cpu<> device;
constexpr ss::adamw rule{.lr = 0.02, .weight_decay = 0.0};

Eigen::MatrixXf fit_in_fp32(const Eigen::MatrixXf& target) {
  Eigen::MatrixXf w = Eigen::MatrixXf::Zero(target.rows(), target.cols());
  Eigen::MatrixXf m = w;
  Eigen::MatrixXf v = w;
  std::int64_t t = 0;
  for (std::int64_t batch = 0; batch < steps; ++batch) {
    const Eigen::MatrixXf g = w - target;
    if (const double norm = ss::grad_norm(device, g); std::isfinite(norm)) {
      ss::step(device, rule, {.step = ++t, .grad_scale = ss::clip_factor(norm, 1.0)}, w, g, m, v);
    }
  }
  return w;
}

Eigen::MatrixXf fit_in_bfloat16(const Eigen::MatrixXf& target) {
  Eigen::MatrixXf master = Eigen::MatrixXf::Zero(target.rows(), target.cols());
  Eigen::MatrixXf m = master;
  Eigen::MatrixXf v = master;
  Eigen::MatrixX<Eigen::bfloat16> w = master.cast<Eigen::bfloat16>();
  for (std::int64_t t = 1; t <= steps; ++t) {
    const Eigen::MatrixX<Eigen::bfloat16> g = w - target.cast<Eigen::bfloat16>();
    const auto [w16, w32, g16, m32, v32] = ss::spans_of(w, master, g, m, v);
    ss::step(device, rule, {.step = t}, ss::master_weights{w16, w32}, g16, m32, v32);
  }
  return w.cast<float>();
}

Eigen::MatrixXf fit_sharded(const Eigen::MatrixXf& target) {
  const ss::tensor_shape shape{target.rows(), target.cols()};
  ss::layout layout;
  const ss::unit_id unit = layout.add_unit("layer", {{.name = "w", .shape = shape}});
  Eigen::MatrixXf fitted;
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<ss::adamw, ss::precision::fp32, ss::zero<3>> optimizer(layout, rule,
                                                                                 ranks);
    optimizer.initialize([](ss::tensor_id, std::size_t, std::span<float> values) {
      ss::as_vector(values).setZero();
    });
    for (std::int64_t t = 1; t <= steps; ++t) {
      {
        const auto weights = optimizer.gather(unit);
        auto gradients = optimizer.gradients(unit);
        ss::as_matrix(gradients["w"], shape) = ss::as_matrix(weights["w"], shape) - target;
        optimizer.reduce(std::move(gradients));
      }
      optimizer.step();
    }
    const auto weights = optimizer.gather(unit);
    if (ranks.rank() == 0) {
      fitted = ss::as_matrix(weights["w"], shape);
    }
  });
  return fitted;
}

}  // namespace

int main() {
  const Eigen::MatrixXf target = Eigen::MatrixXf::Random(30, 20);
  bool close = true;
  for (const auto fit : {fit_in_fp32, fit_in_bfloat16, fit_sharded}) {
    const float error = (fit(target) - target).cwiseAbs().maxCoeff<Eigen::PropagateNaN>();
    std::cout << "largest error " << error << '\n';
    close = close && error < 0.01F;
  }
  return close ? 0 : 1;
}
