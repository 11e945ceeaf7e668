#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/system/serial_worker.hpp>
#include <shardstep/zero/agreement.hpp>
#include <shardstep/zero/call_log.hpp>
#include <shardstep/zero/partition.hpp>
#include <shardstep/zero/traffic.hpp>

namespace shardstep::detail {

/// Which of the `traffic_counters` a transfer adds to.
using cargo = std::uint64_t traffic_counters::*;

/// The ranks that share a partition. Every collective call is logged, and the logs are compared
/// before any data moves, so a rank that has gone another way gets an error rather than another
/// unit's bytes. Copies are the same team: an optimizer's containers share one log.
class team {
 public:
  /// Collective. `settings` has one line for each further thing that must match across ranks.
  team(const partition& split, communicator_ref ranks, const std::string& settings)
      : state_(std::make_shared<state>(split, ranks)) {
    if (split.rank() != ranks.rank() || split.world_size() != ranks.size()) {
      fail("the partition is for rank ", split.rank(), " of ", split.world_size(),
           " but the communicator is rank ", ranks.rank(), " of ", ranks.size());
    }
    if (size() > 1) {
      require_same_setup(ranks, settings + describe_partition());
      // No two live teams have the same address on rank 0.
      state_->id = gather_values(ranks, reinterpret_cast<std::uintptr_t>(state_.get())).front();
    }
  }

  [[nodiscard]] const partition& split() const { return state_->split; }
  [[nodiscard]] const placement& places() const { return placement_of(split()); }
  [[nodiscard]] const layout& model() const { return split().layout(); }
  [[nodiscard]] communicator_ref ranks() const { return state_->ranks; }
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(ranks().size()); }
  [[nodiscard]] const traffic_counters& traffic() const { return state_->traffic; }

  /// Logs a call, without waiting for the other ranks unless the log is full.
  void note(const collective_call& call) const {
    state_->checks.rethrow_any_failure();
    if (state_->log.nearly_full()) {
      agree(call);
    } else if (size() > 1) {
      state_->log.append(call);
      state_->unchecked = true;
    }
  }

  /// Returns once every rank is in this same call, after the same calls, and all that they started
  /// on the CPU has finished. Otherwise it throws on every rank.
  void agree(const collective_call& call) const {
    state_->checks.rethrow_any_failure();
    if (size() == 1) {
      return;
    }
    wait([&] {
      finish_background();
      state_->checks.rethrow_any_failure();
      state_->log.append(call);
      const agreement::position mine = position_to_check(true);
      state_->log.clear();
      state_->checks.compare(mine);
    });
  }

  /// As `agree`, for a call that is about to replace all that failed files have lost. Returns their
  /// failure, if there was one. Unless the call succeeds, give that back to `refuse_calls`.
  [[nodiscard]] std::exception_ptr agree_to_recover(const collective_call& call) const {
    std::exception_ptr lost;
    try {
      agree(call);
      return lost;
    } catch (const io_error&) {
      lost = std::current_exception();
    }
    // Every rank failed in the same comparison, but each may have logged more calls after it.
    finish_background();
    state_->checks.forget_failure();
    state_->log.clear();
    try {
      agree(call);
    } catch (...) {
      refuse_calls(lost);
      throw;
    }
    return lost;
  }

  /// Makes later calls throw an `io_error`, until `agree_to_recover`. Every rank does this at once.
  void refuse_calls(std::exception_ptr lost) const { state_->checks.remember(std::move(lost)); }

  /// Queues `move` for the latest call. It sends `bytes` to each other rank, and may run on another
  /// thread after its container has been moved, so it must capture by value.
  template <class Queue, class Move>
  void transfer(const Queue& queue, cargo kind, std::size_t bytes, const Move& move) const {
    const bool check_first = state_->unchecked;
    const agreement::position mine = check_first ? position_to_check(false) : position(false);
    state_->traffic.*kind += bytes * (size() - 1);
    ++state_->traffic.transfers;
    wait([&] {
      queue.submit([checks = &state_->checks, check_first, mine, move] {
        checks->unless_files_failed([&] {
          if (check_first) {
            checks->compare(mine);
          }
          checks->guard(mine.calls.latest, move);
        });
      });
    });
  }

  /// Queues `work` on this rank's files, as `transfer` does. The next transfer or `agree` throws on
  /// every rank if it failed.
  template <class Queue, class Work>
  void queue_file_work(const Queue& queue, const Work& work) const {
    state_->unchecked = true;
    wait([&] {
      queue.submit([checks = &state_->checks, work] {
        checks->unless_files_failed([&] { checks->use_files(work); });
      });
    });
  }

  /// The same on this thread, while nothing is queued.
  template <class Work>
  void use_files(const Work& work) const {
    state_->checks.use_files(work);
  }

  /// Collective. Throws on every rank if the files of any have failed.
  void require_sound_files() const { agree(collective_call{state_->log.summarize().latest}); }

  /// Runs `work`, which uses `ranks()` directly after an `agree`.
  template <class Work>
  void communicate(const Work& work) const {
    if (size() == 1) {
      work();
      return;
    }
    wait([&] {
      finish_background();
      state_->checks.guard(state_->log.summarize().latest, work);
    });
  }

  /// Waits for the second thread. A failure there belongs to an earlier call, and already says so.
  void finish_background() const {
    if (serial_worker* worker = worker_of(ranks())) {
      worker->wait();
    }
  }

  /// Runs `block`, and counts its time as waiting. Throws if what it waited for has failed.
  template <class Block>
  void wait(const Block& block) const {
    const auto start = std::chrono::steady_clock::now();
    block();
    state_->traffic.waiting += std::chrono::steady_clock::now() - start;
    state_->checks.rethrow_any_failure();
  }

  /// Runs `work`, which is not collective. If it throws on any rank, this throws on every rank.
  template <class Work>
  void succeed_together(std::string_view doing, Work work) const {
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    std::vector<int> failed;
    communicate([&] { gather_into(ranks(), failure ? 1 : 0, failed); });
    if (failure) {
      std::rethrow_exception(failure);
    }
    if (const auto rank = std::find(failed.begin(), failed.end(), 1); rank != failed.end()) {
      fail<failed_elsewhere>("rank ", rank - failed.begin(), " failed while ", doing,
                             "; its own error says why");
    }
  }

  /// As `succeed_together`, but every rank gets an `Error` with the first failure's own message.
  template <class Error, class Work>
  void fail_together(Work work) const {
    std::string problem;
    try {
      work();
    } catch (const error& failure) {
      problem = failure.what();
    }
    problem = first_text(ranks(), problem);
    if (!problem.empty()) {
      throw Error(problem);
    }
  }

 private:
  struct state {
    state(const partition& described, communicator_ref members)
        : split(described), ranks(members), checks(described, members, log) {}

    partition split;
    communicator_ref ranks;
    std::uint64_t id = 0;
    call_log log;
    agreement checks;
    bool unchecked = false;
    traffic_counters traffic;
  };

  [[nodiscard]] agreement::position position(bool blocking) const {
    return {state_->id, state_->log.summarize(), blocking ? 1U : 0U};
  }

  [[nodiscard]] agreement::position position_to_check(bool blocking) const {
    state_->unchecked = false;
    ++state_->traffic.checks;
    return position(blocking);
  }

  [[nodiscard]] std::string describe_partition() const {
    const bucket_options& buckets = places().options;
    std::string text = concat("ZeRO stage ", split().stage().number(),
                              "\nlargest_resident_unit = ", buckets.largest_resident_unit,
                              "\nresident_total = ", buckets.resident_total,
                              "\nupdate_wave = ", buckets.update_wave, "\n");
    for (const unit_id unit : model().units()) {
      text += concat("unit '", model().unit(unit).name, "'\n");
      for (const tensor_id tensor : model().unit(unit).tensors) {
        const tensor_spec& spec = model().tensor(tensor);
        text += concat(spec.frozen ? "frozen " : "", "tensor '", spec.name, "' ", spec.shape.text(),
                       " with factors ", spec.lr_factor, " and ", spec.decay_factor, "\n");
      }
    }
    return text;
  }

  std::shared_ptr<state> state_;
};

}  // namespace shardstep::detail
