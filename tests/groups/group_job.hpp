#pragma once

// A run with several rules, unused tensors, an EMA and each tensor's norms. The ranks' gradients
// differ, but their mean is exact and does not depend on how many there are. So every stage,
// offload and number of ranks must give the same bits.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "groups/caller_memory.hpp"
#include "zero/trainer.hpp"

namespace test::groups {

using rule = std::variant<ss::muon, ss::adamw, ss::lamb, ss::momentum_sgd, ss::sgd>;

/// Muon has a fused matrix, one stored as [in, out], and a batch of experts. Tensors of all five
/// groups share units, and straddle the ranks' slices.
ss::layout mixed_model();
std::vector<rule> mixed_rules();

struct group_job {
  ss::layout model = mixed_model();
  std::vector<rule> rules = mixed_rules();
  ss::precision_id precision = ss::precision_id::fp32;
  int stage = 0;
  int ranks = 1;
  ss::zero_options options{.max_grad_norm = 30.0,
                           .loss_scale = ss::loss_scaling::fixed(4),
                           .buckets = {.largest_resident_unit = 1024, .update_wave = 1024},
                           .offload = {.chunk_size = 1024, .file_chunk_size = 1024},
                           .skip_unused = true,
                           .ema_decay = 0.75};
  int iterations = 5;
  lending lends = lending::none;
};

/// The same job at a stage, and with all offloaded that can be.
group_job at(group_job run, int stage, int ranks);
group_job offloaded(group_job run, ss::tier where, const std::string& folder = {});
/// A job whose tensors are long enough to be sent from the caller's buffers, in several rounds.
inline group_job with_long_tensors() {
  group_job run{.model = {}, .rules = {ss::sgd{.lr = 0.5}}, .iterations = 2};
  run.model.add_unit("long", {{.name = "a", .shape = {std::size_t{256} * 1500}},
                              {.name = "b", .shape = {(std::size_t{256} * 901) + 3}},
                              {.name = "c", .shape = {77}},
                              {.name = "d", .shape = {std::size_t{256} * 2100}},
                              {.name = "e", .shape = {1024}}});
  run.options.ema_decay.reset();
  run.options.reduce_buffer_bytes = std::size_t{1} << 19U;
  return run;
}
/// The same job on buffers that the trainer owns.
inline group_job lent(group_job run, lending how) {
  run.lends = how;
  return run;
}
std::string name_of(const group_job& run);

// tests/fixtures/make_pytorch_groups.py has the same three.
float first_weight(std::size_t tensor, std::size_t index);
float mean_gradient(int iteration, std::size_t tensor, std::size_t index);
/// A tensor whose name starts with "rare" has a gradient only in odd iterations, from one rank.
bool has_gradient(int iteration, const std::string& tensor);

/// All that a rank can see, by tensor. A tensor's states are end to end.
struct results {
  tensors weights;
  tensors working;
  tensors states;
  tensors ema;
  tensors ema_working;
  std::vector<std::int64_t> steps;
  /// Of each iteration since the start or a load: the global norm, and each tensor's two.
  std::vector<std::vector<double>> norms;
};

/// The first bit that differs, or `none`. Norms count only for the iterations that both made.
std::string difference(const results& actual, const results& expected);

/// Copies to or from the device's memory, in the order of its compute stream, and waits.
using device_copy = std::function<void(void* to, const void* from, std::size_t bytes)>;

/// The job's `options`, with the memory that it lends, if any.
struct rank_options {
  rank_options(const group_job& run, const device_allocator& allocate);

  std::optional<caller_memory> memory;
  ss::zero_options options;
};

class rank_loop {
 public:
  /// Sets the weights. Memory that is lent is reached only through the caller's own pointers.
  rank_loop(group_job run, const rank_options& own, ss::detail::engine& borrowed, int rank,
            device_copy copy);

  /// Runs the iterations from the optimizer's step count up to `end`.
  void run_to(int end);
  [[nodiscard]] results snapshot() const;
  results finish();

  friend ss::detail::engine& engine_of(rank_loop& loop) { return loop.engine_; }

 private:
  [[nodiscard]] bool uses(int iteration, const ss::tensor_spec& spec) const;
  /// It is NaN for a tensor that this rank does not use.
  [[nodiscard]] std::vector<float> own_gradient(int iteration, ss::tensor_id tensor) const;
  void backward(int iteration, ss::unit_id unit);
  [[nodiscard]] tensors read_all() const;
  [[nodiscard]] tensors gather_all() const;

  group_job run_;
  const caller_memory* lent_;
  ss::detail::engine& engine_;
  int rank_;
  device_copy copy_;
  std::vector<std::vector<double>> norms_;
};

using script = std::function<results(rank_loop&)>;

/// One rank on the CPU. It also checks that the optimizer holds what the plan says.
results run_rank(const group_job& run, ss::communicator_ref ranks,
                 const script& steps = &rank_loop::finish);

/// What `steps` returns on every thread rank. Throws unless that is the same on each.
results on_cpu(const group_job& run, const script& steps = &rank_loop::finish);

}  // namespace test::groups
