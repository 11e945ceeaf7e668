#pragma once

// Runs jobs on thread ranks. Ranks only return results: assertions belong on the main thread.

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "zero/job.hpp"

namespace test {

/// Sets weights to their `initial_weight`.
void fill_initial(ss::tensor_id tensor, std::size_t first, std::span<float> values);

/// One rank of a job, with its weights initialized.
class trainer {
 public:
  trainer(job run, ss::communicator_ref communicator);

  optimizer* operator->() const { return held.get(); }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] ss::unit_id unit(std::string_view name) const;
  [[nodiscard]] ss::tensor_id tensor(std::string_view name) const;

  /// Adds the job's gradients, times the loss scale.
  void fill(const handle& gradients, int micro_batch = 0) const;
  /// Gathers, fills and reduces one unit.
  void backward(ss::unit_id unit, int micro_batch = 0);
  /// All units and micro-batches of this iteration.
  void backward();
  /// Ends this iteration.
  void step();
  void iterate();
  /// Makes `next` the next iteration, as after a load.
  void go_to(int next) { reports_.resize(static_cast<std::size_t>(next)); }
  /// Runs the iterations that are left, and takes a `snapshot`.
  outcome finish();
  [[nodiscard]] outcome snapshot() const;

  std::unique_ptr<optimizer> held;

 private:
  [[nodiscard]] int iteration() const { return static_cast<int>(reports_.size()); }

  job run_;
  int rank_;
  std::vector<ss::step_report> reports_;
  std::uint64_t gathered_hash_ = 0;
};

/// The type and message of what `call` throws, as in "usage_error: shardstep: ...".
std::string error_of(const std::function<void()>& call);
inline constexpr std::string_view no_error = "(nothing was thrown)";

/// What each rank returns. An exception is passed on.
std::vector<std::string> on_ranks(int ranks,
                                  const std::function<std::string(ss::communicator_ref)>& work,
                                  std::chrono::duration<double> timeout = std::chrono::seconds{60});

/// What `script` returns on every rank of `run`. Throws unless that is the same on each.
outcome train(const job& run, const std::function<outcome(trainer&)>& script = &trainer::finish);

}  // namespace test
