#pragma once

// The clock of every deadline. A scheduler, a debugger or Ctrl-Z may stop a job for hours, and no
// rank must be blamed for that time when the job is continued.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace shardstep::detail {

/// Measures a wait, less any time for which the process was suspended. No clock of the system does
/// that, so the waiter looks often, and a gap between two looks counts for `longest_gap` at most.
class awake_timer {
  using clock = std::chrono::steady_clock;

 public:
  static constexpr std::chrono::duration<double> longest_gap{0.05};

  [[nodiscard]] std::chrono::duration<double> waited() {
    const clock::time_point now = clock::now();
    waited_ += std::min<std::chrono::duration<double>>(now - last_look_, longest_gap);
    last_look_ = now;
    return waited_;
  }

 private:
  std::chrono::duration<double> waited_{0};
  clock::time_point last_look_ = clock::now();
};

/// As `changed.wait_for(lock, patience, done)`, by an `awake_timer`.
template <class Done>
bool wait_awake(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                std::chrono::duration<double> patience, Done done) {
  for (awake_timer timer; timer.waited() < patience;) {
    if (changed.wait_for(lock, std::min(patience, awake_timer::longest_gap / 2), done)) {
      return true;
    }
  }
  return done();
}

}  // namespace shardstep::detail
