#pragma once

// The barrier on which the collectives of thread ranks are built.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/transport.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

/// Where thread ranks meet to read each other's memory. In a meeting every rank brings an offer and
/// waits for the others' offers, then copies what it needs, then waits until all have copied.
///
/// A meeting can fail only in the first wait, when nobody has read anything. After that every rank
/// just copies, so the second wait needs no deadline, and no rank can unwind and free a buffer that
/// another is still reading.
class rendezvous {
 public:
  /// The call that a rank is making, and the memory that the others may read.
  struct offer {
    call_signature call;
    const std::byte* data = nullptr;
    /// Whether it is for a `transfer`, which gives way to any other call with `rank_strayed`.
    bool is_transfer = false;

    [[nodiscard]] const call_signature& signature() const { return call; }
  };

  rendezvous(std::size_t ranks, std::chrono::duration<double> timeout)
      : offers_(ranks), waiting_(ranks), timeout_(timeout) {}

  [[nodiscard]] std::size_t size() const { return offers_.size(); }

  /// Waits for every rank's offer. Then, for each of `reads`, which must not throw: calls
  /// `read(offers)`, and waits until every rank has.
  template <class... Reads>
  void meet(std::size_t rank, const offer& mine, Reads... reads) {
    arrive(rank, mine);
    ((reads(std::span<const offer>{offers_}), wait_for_readers()), ...);
  }

  /// Makes every meeting that some rank has yet to join fail. Only the first reason is reported.
  /// If `a_rank_failed` with an error of its own, the others get `failed_elsewhere`.
  void close(std::string reason, bool a_rank_failed = false) {
    const std::scoped_lock lock(mutex_);
    close_locked(std::move(reason), a_rank_failed);
  }

  /// The error of the meeting that timed out. Empty if none has.
  [[nodiscard]] std::string stall() {
    const std::scoped_lock lock(mutex_);
    return timed_out_ ? closed_because_ : "";
  }

  /// How long the other ranks may take to leave after a failure.
  [[nodiscard]] std::chrono::duration<double> time_to_leave() {
    const std::scoped_lock lock(mutex_);
    return detail::time_to_leave(timeout_, timed_out_);
  }

 private:
  void arrive(std::size_t rank, const offer& mine) {
    std::unique_lock lock(mutex_);
    const std::uint64_t phase = phase_;
    if (closed_because_.empty()) {
      offers_[rank] = mine;
      waiting_[rank] = true;
      if (++count_ == size()) {
        complete_meeting();
      }
      if (!wait_awake(changed_, lock, timeout_, [&] {
            return phase_ != phase || !closed_because_.empty() || !waiting_[rank];
          })) {
        timed_out_ = true;
        close_locked(concat(name_ranks(size(), [&](std::size_t r) { return !waiting_[r]; }),
                            " did not join ", mine.call.name, within(timeout_)));
      }
    }
    // The phase moves on only if every rank arrived with the same call.
    if (phase_ == phase && closed_because_.empty()) {
      throw rank_strayed();
    }
    if (phase_ == phase && a_rank_failed_) {
      fail<failed_elsewhere>(closed_because_);
    }
    if (phase_ == phase) {
      fail<communication_error>(closed_because_);
    }
  }

  void complete_meeting() {
    const auto transfers =
        static_cast<std::size_t>(std::ranges::count_if(offers_, &offer::is_transfer));
    if (transfers > 0 && transfers < size()) {
      for (std::size_t rank = 0; rank < size(); ++rank) {
        waiting_[rank] = !offers_[rank].is_transfer;
      }
      count_ -= transfers;
      changed_.notify_all();
      return;
    }
    if (std::string mismatch = describe_mismatch(offers_); !mismatch.empty()) {
      close_locked(std::move(mismatch));
      return;
    }
    waiting_.assign(size(), false);
    next_phase();
  }

  void wait_for_readers() {
    std::unique_lock lock(mutex_);
    const std::uint64_t phase = phase_;
    if (++count_ == size()) {
      next_phase();
    } else {
      changed_.wait(lock, [&] { return phase_ != phase; });
    }
  }

  void next_phase() {
    count_ = 0;
    ++phase_;
    changed_.notify_all();
  }

  void close_locked(std::string reason, bool a_rank_failed = false) {
    if (closed_because_.empty()) {
      a_rank_failed_ = a_rank_failed;
      closed_because_ = std::move(reason);
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<offer> offers_;
  std::vector<bool> waiting_;
  std::size_t count_ = 0;    ///< The ranks that have reached the current wait.
  std::uint64_t phase_ = 0;  ///< The waits that all ranks have passed.
  std::string closed_because_;
  bool a_rank_failed_ = false;
  bool timed_out_ = false;
  std::chrono::duration<double> timeout_;
};

}  // namespace shardstep::detail
