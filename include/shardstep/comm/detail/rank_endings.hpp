#pragma once

// What `run_ranks` remembers about the ranks that have ended.

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <string_view>
#include <vector>

#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

/// Which ranks have ended, and which exception the caller is to get. Any thread may use it.
class rank_endings {
 public:
  explicit rank_endings(std::size_t ranks) : ended_(ranks) {}

  /// Keeps the exception that is being handled. An echo only reports that another rank failed, so
  /// that rank's own exception is preferred even if the echo arrives first.
  void keep_exception(bool is_echo) {
    const std::scoped_lock lock(mutex_);
    std::exception_ptr& kept = is_echo ? echo_ : first_failure_;
    kept = kept ? kept : std::current_exception();
  }

  void mark_ended(std::size_t rank) {
    const std::scoped_lock lock(mutex_);
    ended_[rank] = true;
    changed_.notify_all();
  }

  /// Waits for every rank to end, and ends the process if one takes longer than `patience`. There
  /// is no gentler way: a thread cannot be stopped, nor left running on the caller's stack data.
  void end_process_unless_all_end(std::chrono::duration<double> patience, std::string_view cause) {
    std::unique_lock lock(mutex_);
    const auto running = [&] {
      return name_ranks(ended_.size(), [&](std::size_t rank) { return !ended_[rank]; });
    };
    if (!wait_awake(changed_, lock, patience, [&] { return running().empty(); })) {
      print_line(concat(cause, "\nshardstep: ", running(), " did not return within ",
                        patience.count(), " s of that, so the process ends here"));
      static_cast<void>(std::fflush(stdout));
      std::_Exit(EXIT_FAILURE);
    }
  }

  /// Call it after every thread has been joined.
  void rethrow_any() const {
    if (first_failure_ || echo_) {
      std::rethrow_exception(first_failure_ ? first_failure_ : echo_);
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> ended_;
  std::exception_ptr first_failure_;
  std::exception_ptr echo_;
};

}  // namespace shardstep::detail
