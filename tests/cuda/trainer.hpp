#pragma once

// Runs the jobs of the CPU's tests on the cuda device. All gradients are uploaded first, and the
// weights that each pass saw are downloaded last, so the loop itself never waits for the stream.

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/gpu.hpp"
#include "cuda/optimizer.hpp"
#include "zero/trainer.hpp"

namespace test::gpu {

enum class offload : std::uint8_t { none, states, weights };

/// Three iterations with clipping, on more units than there are slots, through small buffers.
job job_at(int stage, int ranks, offload what = offload::none,
           ss::precision_id precision = ss::precision_id::mixed_fp16);

class trainer {
 public:
  trainer(job run, ss::communicator_ref ranks);

  optimizer* operator->() const { return held_.get(); }
  [[nodiscard]] const ss::layout& model() const { return run_.how.layout; }
  [[nodiscard]] cudaStream_t queue() const { return queue_; }

  /// The first one initializes the weights.
  void forward(int micro_batch = 0);
  /// The first unit is tied: its gradients are open throughout, and written at both ends.
  void backward(int micro_batch = 0, const std::function<void(ss::unit_id)>& before_unit = {});
  void step();
  void iterate();
  /// Runs the iterations that are left, and collects what the CPU's trainer does.
  outcome finish();

  /// The optimizer's call that is under way, or was the last.
  std::string_view phase;

 private:
  [[nodiscard]] int iteration() const { return static_cast<int>(reports_.size()); }
  [[nodiscard]] bool omits(int iteration, int micro_batch, ss::unit_id id) const;
  /// Where a tensor lies in an array that has the whole model for each micro-batch of the job.
  [[nodiscard]] std::size_t offset(int iteration, int micro_batch, ss::tensor_id tensor) const;
  void look_at(ss::unit_id id, int micro_batch, const device_bytes& log);
  void add_gradients(unit& gradients, ss::unit_id id, int micro_batch, ss::part share) const;
  [[nodiscard]] std::uint64_t hash_of(const device_bytes& log) const;

  job run_;
  std::vector<std::size_t> starts_;
  std::size_t size_;
  device_bytes gradients_;
  device_bytes seen_forwards_;
  device_bytes seen_backwards_;
  stream queue_;
  std::unique_ptr<optimizer> held_;
  std::vector<ss::step_report> reports_;
  bool initialized_ = false;
};

/// As `finish`, after detours that must leave no trace: a discarded backward pass, a forward pass
/// just before a step, and the first tensor overwritten and restored between two passes that read
/// it.
outcome interrupted(trainer& self);

/// Runs `work` on each of `size` ranks, and passes on an exception.
using launcher =
    std::function<void(int size, const std::function<void(ss::communicator_ref)>& work)>;

/// Thread ranks that share the current GPU.
void on_threads(int size, const std::function<void(ss::communicator_ref)>& work);

/// How some rank's outcome differs from `expected`, or `none`.
std::string difference_in_training(
    const job& run, const outcome& expected,
    const std::function<outcome(trainer&)>& script = &trainer::finish,
    const launcher& launch = on_threads);

}  // namespace test::gpu
