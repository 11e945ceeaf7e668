#pragma once

// A training run as data, and what it leaves behind.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "support/buffer.hpp"
#include "zero/optimizer.hpp"

namespace test {

inline constexpr std::array all_stages{0, 1, 2, 3};
/// With Adam, the first three take 16 bytes for a parameter, and the lean ones fewer.
inline constexpr std::array all_precisions{ss::precision_id::fp32, ss::precision_id::mixed_bf16,
                                           ss::precision_id::mixed_fp16};
inline constexpr std::array lean_precisions{ss::precision_id::split, ss::precision_id::pure_bf16,
                                            ss::precision_id::compact};

/// Each rule with every term in play, and an eps that keeps rounding errors from growing.
inline constexpr std::array<ss::any_rule, 4> busy_rules{
    ss::adamw{.lr = 0.01, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-2, .weight_decay = 0.3},
    ss::adam{.lr = 0.01, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-2, .weight_decay = 0.3},
    ss::lion{.lr = 0.01, .beta1 = 0.8, .beta2 = 0.95, .weight_decay = 0.3},
    ss::adagrad{.lr = 0.01, .eps = 1e-2, .weight_decay = 0.3, .lr_decay = 0.1}};

/// With beta2 = 0, Lion's state is the very gradient that the last step applied.
inline constexpr ss::lion gradient_probe{.lr = 0.01, .beta2 = 0.0};

/// Units "embedding" {wte}, "block" {w, b, frozen base, empty} and "head" {gain, out}, whose
/// tensors straddle the ranks' slices.
ss::layout small_model();

/// One element of one backward pass. Iterations count from 0, skipped steps included.
struct site {
  int iteration = 0;
  int micro_batch = 0;
  int rank = 0;
  ss::tensor_id tensor{};
  std::size_t index = 0;
};

/// In [-1, 1], with every bit of a float in use.
float noise(const site& at);
float initial_weight(ss::tensor_id tensor, std::size_t index);

struct job {
  setup how{.layout = small_model(), .rule = busy_rules[0]};
  int ranks = 1;
  /// One entry for each iteration.
  std::vector<int> micro_batches{1, 1, 1};
  double grad_scale = 1.0;
  /// Before loss scaling. By default `noise`, cut to what the precision holds exactly.
  std::function<float(const site&)> gradient{};
  /// If set, the rate of each iteration.
  std::function<double(int iteration)> lr{};
  /// If set, whether every rank leaves a unit out of a micro-batch.
  std::function<bool(int iteration, int micro_batch, ss::unit_id)> omits{};

  /// If set, a number for each rank's host, of which its host name is made up.
  std::vector<int> hosts{};

  [[nodiscard]] float gradient_at(const site& at) const;
};

/// The default job at a stage.
job job_at(int stage, int ranks, ss::precision_id precision = ss::precision_id::fp32);

/// The same job with the exchange that copies.
inline job copying(job run) {
  run.how.options.share_memory = false;
  return run;
}

/// What `plan_memory` takes.
ss::job_shape shape_of(const job& run);

/// For CAPTURE.
std::string name_of(const job& run);

/// Values of each tensor, in layout order.
using tensors = std::vector<std::vector<float>>;

/// All that one rank can see of its optimizer.
struct outcome {
  tensors weights;
  tensors working;
  /// A frozen tensor's are empty.
  std::vector<tensors> states;
  std::vector<ss::step_report> reports;
  /// Of every weight that a backward pass was given.
  std::uint64_t gathered_hash = 0;
  std::int64_t step_count = 0;
  double loss_scale = 0;
};

/// The first bit that differs, or `none`.
std::string difference(const tensors& actual, const tensors& expected);
std::string difference(const outcome& actual, const outcome& expected);

/// The nearest value that a precision's working type holds.
float rounded(ss::precision_id precision, float value);
tensors rounded(ss::precision_id precision, tensors values);

/// Every element of `like` replaced by `value`.
tensors filled(tensors like, float value);

}  // namespace test
