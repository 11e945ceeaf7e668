#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/zero/call_log.hpp>
#include <shardstep/zero/partition.hpp>

namespace shardstep::detail {

/// Compares the ranks' call logs, and remembers a failure. All that is here runs in the
/// communicator's order, on either of its threads.
class agreement {
 public:
  /// What ranks compare.
  struct position {
    /// Tells apart optimizers that share a communicator.
    std::uint64_t team = 0;
    call_log::summary calls;
    /// 1 if the latest call waits for the comparison, and so has changed nothing yet.
    std::uint32_t blocking = 0;
    /// 1 if a file of this rank has failed. `compare` sets it.
    std::uint32_t file_failed = 0;
  };

  agreement(partition split, communicator_ref ranks, const call_log& log)
      : split_(std::move(split)),
        ranks_(ranks),
        log_(&log),
        positions_(static_cast<std::size_t>(ranks.size())),
        messages_(positions_.size()) {}

  /// Returns once every rank has come to the same position. Otherwise it throws on every rank.
  void compare(position mine) {
    guard(mine.calls.latest, [&] {
      mine.file_failed = file_failure_.empty() ? 0 : 1;
      gather_positions(mine);
      if (std::any_of(positions_.begin(), positions_.end(),
                      [](const position& p) { return p.file_failed != 0; })) {
        throw io_error(first_text(ranks_, file_failure_));
      }
    });
    const position& first = positions_[0];
    const auto odd = std::find_if(positions_.begin(), positions_.end(), [&](const position& p) {
      return p.team != first.team || p.calls != first.calls;
    });
    if (odd == positions_.end()) {
      return;
    }
    std::string difference;
    guard(mine.calls.latest, [&] {
      difference = first_difference(static_cast<std::size_t>(odd - positions_.begin()));
    });
    if (!nothing_changed()) {
      remember(std::make_exception_ptr(communication_error("shardstep: " + difference)));
      abort_if_possible(ranks_, difference);
    }
    fail<communication_error>(difference);
  }

  /// Runs `work`, which communicates for `call`. If it throws, ranks are left in unknown places, so
  /// every later call throws the same.
  template <class Work>
  void guard(const collective_call& call, const Work& work) {
    rethrow_any_failure();
    try {
      work();
    } catch (const failed_elsewhere& cause) {
      remember(std::make_exception_ptr(failed_elsewhere(in_context(cause, call))));
    } catch (const communication_error& cause) {
      remember(std::make_exception_ptr(communication_error(in_context(cause, call))));
      abort_if_possible(ranks_, cause.what());
    } catch (const io_error&) {
      remember(std::current_exception());
    } catch (...) {
      remember(std::current_exception());
      abort_if_possible(ranks_, describe_current_exception());
    }
    rethrow_any_failure();
  }

  /// Runs `work`, which uses this rank's files. A failure is kept for the next comparison, which
  /// throws it on every rank. What `work` was to read must not be used before then.
  template <class Work>
  void use_files(const Work& work) {
    rethrow_any_failure();
    try {
      work();
    } catch (const io_error& cause) {
      const std::string text = concat(cause.what(), ". Rank ", split_.rank(),
                                      " has lost part of its state, so the optimizer cannot go on "
                                      "until a checkpoint is loaded");
      if (ranks_.size() == 1) {
        remember(std::make_exception_ptr(io_error(text)));
        rethrow_any_failure();
      }
      file_failure_ = file_failure_.empty() ? text : file_failure_;
    }
  }

  /// Runs a queued task. All ranks learn of a failed file at the same point, so the communicator is
  /// still in order: that failure stays here, and does not end the communicator's second thread.
  template <class Task>
  static void unless_files_failed(const Task& task) {
    try {
      task();
    } catch (const io_error&) {  // NOLINT(bugprone-empty-catch): it has been remembered
    }
  }

  void rethrow_any_failure() const {
    if (failed_) {
      std::rethrow_exception(failure_);
    }
  }

  /// Every later call throws the first failure that was given here.
  void remember(std::exception_ptr failure) {
    const std::scoped_lock lock(remembering_);
    if (!failed_) {
      failure_ = std::move(failure);
      failed_ = true;
    }
  }

  /// For a failed file only, and while nothing is queued.
  void forget_failure() {
    failed_ = false;
    file_failure_.clear();
  }

 private:
  /// Of an odd size, so that a gather of the caller's own is refused, and not taken for a position.
  using message = std::array<std::byte, sizeof(position) + 3>;

  void gather_positions(const position& mine) {
    message sent{};
    std::memcpy(sent.data(), &mine, sizeof mine);
    gather_into(ranks_, sent, messages_);
    for (std::size_t rank = 0; rank < positions_.size(); ++rank) {
      std::memcpy(static_cast<void*>(&positions_[rank]), messages_[rank].data(), sizeof mine);
    }
  }

  [[nodiscard]] std::string in_context(const error& cause, const collective_call& call) const {
    return concat(cause.what(), " (rank ", split_.rank(), " was ", describe(split_.layout(), call),
                  ")");
  }

  /// Whether the ranks parted only in calls that are waiting here, so that all can go on.
  [[nodiscard]] bool nothing_changed() const {
    return std::all_of(positions_.begin(), positions_.end(), [&](const position& p) {
      const position& first = positions_[0];
      return p.blocking != 0 && p.team == first.team && p.calls.count == first.calls.count &&
             p.calls.earlier_hash == first.calls.earlier_hash;
    });
  }

  /// Collective.
  [[nodiscard]] std::string first_difference(std::size_t odd) const {
    collective_call its = positions_[odd].calls.latest;
    collective_call first = positions_[0].calls.latest;
    if (std::all_of(positions_.begin(), positions_.end(),
                    [&](const position& p) { return p.team == positions_[0].team; })) {
      const std::vector<collective_call> all_its = calls_of(odd);
      const std::vector<collective_call> all_first = calls_of(0);
      const auto [a, b] =
          std::mismatch(all_its.begin(), all_its.end(), all_first.begin(), all_first.end());
      its = a == all_its.end() ? its : *a;
      first = b == all_first.end() ? first : *b;
    }
    return describe_difference(split_.layout(), odd, its, first);
  }

  [[nodiscard]] std::vector<collective_call> calls_of(std::size_t rank) const {
    std::vector<collective_call> calls(positions_[rank].calls.count);
    if (std::cmp_equal(rank, ranks_.rank())) {
      std::copy_n(log_->first(calls.size()).begin(), calls.size(), calls.begin());
    }
    ranks_.broadcast(as_writable_bytes(std::span{calls}), static_cast<int>(rank));
    return calls;
  }

  partition split_;
  communicator_ref ranks_;
  const call_log* log_;
  std::vector<position> positions_;
  std::vector<message> messages_;
  std::string file_failure_;
  std::mutex remembering_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
};

}  // namespace shardstep::detail
