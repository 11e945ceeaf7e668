#pragma once

// Keeps the ranks of an optimizer in step, and makes them fail together. Every collective call is
// logged, and data moves only for calls that were compared, now or in an earlier step. So a rank
// that has gone another way gets an error and never another unit's bytes. See "The order of
// collectives" and "Failure" in docs/design-notes.md.

#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <type_traits>

#include <shardstep/system/serial_worker.hpp>
#include <shardstep/zero/detail/lockstep/call_checker.hpp>
#include <shardstep/zero/reports.hpp>

namespace shardstep::detail {

class lockstep {
 public:
  /// Collective. `settings` has a line for each thing that must be the same on every rank, and one
  /// of them decides `uses_files`. It borrows `model`.
  lockstep(const layout& model, communicator_ref ranks, const std::string& settings,
           bool uses_files)
      : ranks_(ranks), uses_files_(uses_files), checker_(model, ranks, log_, latch_) {
    if (!alone()) {
      require_same_setup(ranks, settings);
      // No two live optimizers have the same address on rank 0.
      id_ = gather_values(ranks, reinterpret_cast<std::uintptr_t>(this)).front();
    }
  }

  [[nodiscard]] communicator_ref ranks() const { return ranks_; }
  [[nodiscard]] const traffic_counters& traffic() const { return traffic_; }

  /// The scope of one public collective call. A blocking call runs `body` only once every rank is
  /// in this same call after the same calls, and returns only if no rank's file failed meanwhile.
  /// Any other call is just logged, and is checked by its first transfer.
  template <class Body>
  auto call(const collective_call& made, Body body) {
    enter(made);
    if constexpr (std::is_void_v<std::invoke_result_t<Body&>>) {
      body();
      leave(made);
    } else {
      auto result = body();
      leave(made);
      return result;
    }
  }

  /// The scope of a call that moves no data, and that one rank may therefore make alone.
  template <class Body>
  auto local_call(Body body) {
    latch_.check();
    if (transport* gpu = gpu_transport_of(ranks_)) {  // A watchdog's abort leaves garbage behind.
      checker_.guard(log_.summarize().latest, [&] { gpu->check_progress({}); });
    }
    return body();
  }

  /// The scope of a call that can replace all state, and so may be made when state is lost.
  /// `verify` changes nothing, and says whether to go on to `overwrite`. Lost state stays lost
  /// unless that succeeds, and sound state is lost if it fails.
  void recovering_call(const collective_call& made, function_ref<bool()> verify,
                       function_ref<void()> overwrite) {
    std::exception_ptr lost;
    try {
      enter(made);
    } catch (const error&) {
      if (latch_.state() != health::state_lost) {
        throw;
      }
      // Every rank failed in the same comparison, but each may have logged more calls after it.
      drain_worker();
      log_.clear();
      lost = latch_.reset();
    }
    bool overwriting = false;
    try {
      if (lost) {
        enter(made);
      }
      overwriting = verify();
      if (overwriting) {
        overwrite();
        leave(made);
        return;
      }
    } catch (...) {
      if (overwriting && !is_handling<communication_error>()) {
        const io_error half_loaded(
            describe_current_exception() +
            ". The optimizer is half loaded, and refuses to go on until a load succeeds");
        latch_.trip(health::state_lost, std::make_exception_ptr(half_loaded));
        throw io_error(half_loaded);
      }
      stay_lost(lost);
      throw;
    }
    stay_lost(lost);
  }

  /// Runs `work`, which changes state as it goes. If it throws, that state is lost: a second try
  /// would apply part of the change twice.
  void irrevocably(function_ref<void()> work) {
    try {
      work();
    } catch (...) {
      latch_.trip(health::state_lost,
                  std::make_exception_ptr(error(
                      describe_current_exception() +
                      ". The step is half made, so the optimizer cannot go on until a checkpoint "
                      "is loaded")));
      throw;
    }
  }

  /// Collective. Runs `work`, which is not. If it throws on any rank, every rank throws the first
  /// such error, with the same type and message, so that all take the same way out.
  void all_or_none(function_ref<void()> work, callers_code runs = callers_code::none) {
    local_failure mine;
    try {
      work();
    } catch (...) {
      mine = local_failure::current(runs, ranks_);
    }
    std::string first;
    communicate([&] { first = broadcast_first_nonempty(ranks_, mine.report); });
    mine.throw_if_any(first);
  }

  /// Collective, inside a blocking call. Runs `work`, which uses `ranks()` on this thread.
  void communicate(function_ref<void()> work) {
    check_files();
    timed([&] {
      drain_worker();
      checker_.guard(log_.summarize().latest, work);
    });
  }

  /// Runs `block`, counts its time as waiting, and throws if what it waited for has failed.
  void timed(function_ref<void()> block) {
    const auto start = std::chrono::steady_clock::now();
    block();
    traffic_.waiting += std::chrono::steady_clock::now() - start;
    traffic_.checks = checker_.comparisons();
    latch_.check();
  }

  /// Runs `work` on this rank's files. If one fails, what `work` was to read is garbage, and every
  /// rank throws before any data is next sent, or at the end of the blocking call.
  void use_files(function_ref<void()> work) {
    latch_.check();
    try {
      work();
    } catch (const io_error& cause) {
      latch_.check();  // The failure may be another rank's, met in a transfer that `work` made.
      const std::string fault = concat(
          cause.what(), ". Rank ", ranks_.rank(), " has lost part of its state, so the optimizer ",
          "cannot go on until a checkpoint is loaded [host ", host_name(), "]");
      latch_.note_file_fault(fault);
      if (alone()) {
        latch_.trip(health::state_lost, std::make_exception_ptr(io_error(fault)));
        latch_.check();
      }
    }
  }

 private:
  friend class checked_queue;

  [[nodiscard]] bool alone() const { return ranks_.size() == 1; }

  void enter(const collective_call& made) {
    latch_.check();
    if (alone()) {
      return;
    }
    if (!made.is_blocking() && !log_.nearly_full()) {
      log_.append(made);
      has_unchecked_calls_ = true;
      return;
    }
    timed([&] {
      drain_worker();
      latch_.check();
      log_.append(made);
      const call_digest mine = digest_to_compare(true);
      log_.clear();
      checker_.compare(mine);
    });
  }

  void leave(const collective_call& made) {
    if (made.is_blocking()) {
      check_files();
    }
  }

  /// Collective. A rank cannot tell whether another has touched a file, so with files in use the
  /// ranks compare every time.
  void check_files() {
    latch_.check();
    if (uses_files_ && !alone()) {
      timed([&] {
        drain_worker();
        checker_.compare(digest_to_compare(false));
      });
    }
  }

  void stay_lost(const std::exception_ptr& lost) {
    if (lost) {
      latch_.trip(health::state_lost, lost);
    }
  }

  /// Waits for the transfer thread. A failure there belongs to an earlier call, and says so itself.
  void drain_worker() const {
    if (serial_worker* worker = worker_of(ranks_)) {
      worker->wait();
    }
  }

  [[nodiscard]] call_digest digest_to_compare(bool waiting) {
    has_unchecked_calls_ = false;

    return {id_, log_.summarize(), waiting ? 1U : 0U};
  }

  communicator_ref ranks_;
  bool uses_files_;
  std::uint64_t id_ = 0;
  call_log log_;
  bool has_unchecked_calls_ = false;
  failure_latch latch_;
  call_checker checker_;
  traffic_counters traffic_;
};

}  // namespace shardstep::detail
