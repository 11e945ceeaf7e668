#pragma once

// The one place where an optimizer remembers that it has failed. See "Failure" in
// docs/design-notes.md.

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <string>
#include <utility>

namespace shardstep::detail {

enum class health : std::uint8_t {
  ok,
  /// Some rank's arrays are garbage, but the ranks are still in step. A successful load mends it.
  state_lost,
  /// The ranks are at unknown places in their collectives. Nothing mends it.
  disconnected
};

/// Both the caller's thread and the transfer thread use it.
class failure_latch {
 public:
  [[nodiscard]] health state() const { return state_; }

  /// Throws the failure that tripped the latch, if there was one.
  void check() const {
    if (state_ != health::ok) {
      std::rethrow_exception(failure_);
    }
  }

  /// Makes every later `check` throw. The first failure is the one that is kept.
  void trip(health state, std::exception_ptr failure) {
    const std::scoped_lock lock(mutex_);
    if (state_ == health::ok) {
      failure_ = std::move(failure);
      state_ = state;
    }
  }

  /// A file fails on one rank, but all must stop at the same collective. So the fault is only noted
  /// here, and the next comparison of calls trips every rank's latch.
  void note_file_fault(std::string fault) {
    const std::scoped_lock lock(mutex_);
    if (file_fault_.empty()) {
      file_fault_ = std::move(fault);
    }
  }
  [[nodiscard]] std::string file_fault() {
    const std::scoped_lock lock(mutex_);
    return file_fault_;
  }

  /// Leaves `state_lost`, and returns its failure. No transfer may be queued.
  std::exception_ptr reset() {
    state_ = health::ok;
    file_fault_.clear();
    return failure_;
  }

 private:
  std::mutex mutex_;
  std::atomic<health> state_ = health::ok;
  std::exception_ptr failure_;
  std::string file_fault_;
};

}  // namespace shardstep::detail
