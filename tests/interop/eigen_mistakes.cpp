// Does not compile: see ../misuse/expect_errors.cmake.

#include <shardstep/interop/eigen.hpp>
#include <shardstep/steps.hpp>

namespace ss = shardstep;

void mistakes(Eigen::MatrixXf& f, const Eigen::MatrixXf& constant, Eigen::MatrixXd& doubles) {
  const ss::cpu<> device;
  // error: an Eigen expression has no memory
  ss::step(device, ss::lion{}, {.step = 1}, f, f * 2, f);
  // error: a temporary matrix would not outlive its use
  ss::step(device, ss::lion{}, {.step = 1}, f, f, Eigen::MatrixXf(f));
  // error: use Eigen objects of float
  const auto [w, g] = ss::spans_of(doubles, f);
  // error: pass weights as a writable
  ss::step(device, ss::lion{}, {.step = 1}, constant, f, f);
  // error: wrong number of states
  ss::step(device, ss::adamw{}, {.step = 1}, f, f, f);
}
