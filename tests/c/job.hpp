#pragma once

// A short training run through the C API, on any device and ranks.

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <shardstep/shardstep.h>

#include <shardstep/zero/layout.hpp>

namespace test::c {

/// Throws the message of a call that failed. Catch2's macros are not for the ranks' threads.
void ok(shardstep_status status);

/// The message of a call that gave the `expected` status.
std::string refusal(shardstep_status status, shardstep_status expected = SHARDSTEP_USAGE_ERROR);

template <class T>
using handle = std::unique_ptr<T, void (*)(T*)>;

handle<shardstep_ranks> one_rank();

/// Runs `work` on a thread for each rank, and rethrows the error of the lowest that failed.
void on_threads(int count, const std::function<void(shardstep_ranks*)>& work);

/// Two units and five tensors. One is frozen, and the others take turns among the groups.
shardstep::layout model_with(std::size_t groups);
handle<shardstep_layout> layout_of(const shardstep::layout& model);

float first_weight(std::size_t tensor, std::size_t index);

/// The last tensor gets no gradient in the second step.
bool is_unused(std::size_t tensor, int step);

/// A gradient that depends on the working weights, in their type.
std::vector<std::byte> gradient_of(shardstep_precision precision,
                                   std::span<const std::byte> weights, int step, int rank,
                                   double loss_scale);

enum class lending : unsigned char { none, flat, list };

struct job {
  static constexpr int steps = 3;

  std::vector<shardstep_rule> rules{shardstep_default_rule(SHARDSTEP_ADAMW)};
  shardstep_precision precision = SHARDSTEP_MIXED_BF16;
  int stage = 0;
  lending lent = lending::none;
  shardstep_options options = shardstep_default_options();
};

/// How to reach the memory of the job's device.
struct device_memory {
  std::function<std::shared_ptr<std::byte>(std::size_t)> allocate = [](std::size_t bytes) {
    const auto held = std::make_shared<std::vector<std::byte>>(bytes);
    return std::shared_ptr<std::byte>(held, held->data());
  };
  std::function<void(void*, const void*, std::size_t)> copy = std::memcpy;
};

/// Each step's report, and then each tensor's step count, weights and first state if it has one.
using record = std::vector<double>;

/// One rank of a job, whose weights are `first_weight`.
class trainer {
 public:
  trainer(const job& run, shardstep_ranks* ranks, device_memory memory = {});

  [[nodiscard]] shardstep_optimizer* get() const { return optimizer_.get(); }

  void train(int step);
  /// Trains for all of the job's steps.
  record finish();
  /// The second part of a `record`.
  [[nodiscard]] record tensors() const;

 private:
  [[nodiscard]] std::size_t bytes_of(std::size_t tensor) const;
  std::vector<shardstep_buffers> allocate_own_buffers();
  void backward(std::size_t tensor, const void* weights, void* gradient, int step);

  job run_;
  int rank_;
  device_memory memory_;
  shardstep::layout model_;
  /// The caller's buffers: all weights, and then all gradients.
  std::shared_ptr<std::byte> own_;
  std::vector<shardstep_buffers> own_tensors_;
  handle<shardstep_optimizer> optimizer_{nullptr, shardstep_optimizer_destroy};
  record reports_;
};

/// The record that `work` gives on thread ranks. It throws unless all have the same.
record same_on_threads(int ranks, const std::function<record(shardstep_ranks*)>& work);
record run_on_threads(const job& run, int ranks);

}  // namespace test::c
