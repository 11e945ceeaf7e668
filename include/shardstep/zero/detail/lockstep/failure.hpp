#pragma once

// How an optimizer remembers that it has failed, and how an exception on one rank becomes one on
// all. See "Failure" in docs/design-notes.md.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <new>
#include <string>
#include <type_traits>
#include <utility>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/storage/detail/weight_range.hpp>
#include <shardstep/system/host.hpp>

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

  /// Leaves `state_lost`, and returns its failure. No transfer or use of a file may be queued.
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

/// Whether the exception that is being handled is an `Exception`.
template <class Exception>
bool is_handling() {
  try {
    throw;
  } catch (const Exception&) {
    return true;
  } catch (...) {
    return false;
  }
}

/// Numbers the library's error types, so that a type can be sent to another rank.
template <class... Errors>
struct error_kinds {
  template <class Error>
  static constexpr char of = [] {
    constexpr std::array same{std::is_same_v<Error, Errors>...};
    return static_cast<char>(std::ranges::find(same, true) - same.begin());
  }();

  /// The first kind that the exception being handled has, or else the last kind.
  static char of_current() {
    const std::array matches{is_handling<Errors>()...};
    return static_cast<char>(std::find(matches.begin(), matches.end() - 1, true) - matches.begin());
  }

  static void raise(char kind, const std::string& message) {
    ((kind == of<Errors> ? throw Errors(message) : void()), ...);
  }
};

/// Each type stands before its base.
using error_kind =
    error_kinds<damaged_file_error, io_error, resource_error, usage_error, failed_elsewhere,
                communication_error, device_error, loss_scale_error, error>;

/// Code of the caller's that some work runs, and whose exceptions stay as they are on their own
/// rank. The other ranks get a `resource_error` for the allocator's, and a `communication_error`
/// for those of `initialize`'s fill.
enum class callers_code : std::uint8_t { none, allocator, fill };

/// A failure on this rank, made ready to be shared.
struct local_failure {
  /// The kind in one byte, and then the message. It is empty if nothing failed.
  std::string report;
  /// What this rank throws in place of the shared error, if the exception was the caller's.
  std::exception_ptr own;

  /// Describes the exception that is being handled.
  static local_failure current(callers_code ran, communicator_ref ranks) {
    char kind = error_kind::of_current();
    std::string message = describe_current_exception();
    bool keep = !is_handling<std::exception>();
    // The caller's own exception may derive from one of ours, but it does not have our prefix.
    const bool is_ours = is_handling<error>() && message.starts_with("shardstep: ");
    if ((ran == callers_code::fill && !is_handling<weight_range_error>()) ||
        (ran == callers_code::allocator && !is_ours)) {
      kind = ran == callers_code::fill ? error_kind::of<failed_elsewhere>
                                       : error_kind::of<resource_error>;
      keep = true;
    } else if (is_handling<std::bad_alloc>()) {
      kind = error_kind::of<resource_error>;
      message = "shardstep: out of memory; leave 64 MiB for each rank to use files with";
    }
    if (ranks.size() > 1) {
      message += concat(" (on rank ", ranks.rank(), ") [host ", host_name(), "]");
    }
    return {kind + message, keep ? std::current_exception() : nullptr};
  }

  /// Throws if `first`, the report of the first rank that failed, is not empty.
  void throw_if_any(const std::string& first) const {
    if (own) {
      std::rethrow_exception(own);
    }
    if (!first.empty()) {
      error_kind::raise(first.front(), first.substr(1));
    }
  }
};

}  // namespace shardstep::detail
