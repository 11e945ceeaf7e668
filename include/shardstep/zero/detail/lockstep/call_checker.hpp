#pragma once

// Compares the ranks' call logs, and says where they parted. See "The order of collectives" in
// docs/design-notes.md.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/detail/agreed_order.hpp>
#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/core/function_ref.hpp>
#include <shardstep/system/serial_worker.hpp>
#include <shardstep/zero/detail/lockstep/call_log.hpp>
#include <shardstep/zero/detail/lockstep/failure.hpp>

namespace shardstep::detail {

/// What ranks compare.
struct call_digest {
  /// Tells apart optimizers that share a communicator.
  std::uint64_t optimizer = 0;
  call_log::summary calls;
  /// 1 if the latest call is waiting for this comparison, and so has changed nothing yet.
  std::uint32_t waiting = 0;
  /// 1 if a file of this rank has failed.
  std::uint32_t file_failed = 0;
  /// It is not compared. A reduction in place has to tell every rank a number, and sends it here.
  std::int64_t news = 0;

  /// It stands for the optimizer, and for all its calls since the ranks last waited for each other.
  [[nodiscard]] std::uint64_t tag() const {
    return calls.latest.added_to(checksum(optimizer, checksum(calls.count, calls.earlier_hash)));
  }
};

/// When a transfer compares the calls before it.
enum class comparison : std::uint8_t { never, unless_agreed, always };

/// Its members run in the communicator's order, on the caller's thread or on the transfer thread.
class call_checker {
 public:
  call_checker(const layout& model, communicator_ref ranks, const call_log& log,
               failure_latch& latch)
      : model_(model),
        ranks_(ranks),
        log_(log),
        latch_(latch),
        digests_(static_cast<std::size_t>(ranks.size())),
        messages_(digests_.size()) {}

  /// Returns once every rank has brought the same digest, and no rank's file has failed. Otherwise
  /// it throws on every rank.
  void compare(call_digest mine) {
    ++comparisons_;
    std::string fault = latch_.file_fault();
    mine.file_failed = fault.empty() ? 0 : 1;
    std::string difference;
    guard(mine.calls.latest, [&] {
      gather_digests(mine);
      const auto odd = std::ranges::find_if(digests_, [&](const call_digest& its) {
        return its.optimizer != digests_[0].optimizer || its.calls != digests_[0].calls;
      });
      if (std::ranges::any_of(digests_, &call_digest::file_failed)) {
        fault = broadcast_first_nonempty(ranks_, fault);
      } else if (odd != digests_.end()) {
        difference = first_difference(static_cast<std::size_t>(odd - digests_.begin()));
      }
    });
    if (!fault.empty()) {
      latch_.trip(health::state_lost, std::make_exception_ptr(io_error(fault)));
      latch_.check();
    }
    if (!difference.empty()) {
      if (!nothing_changed()) {
        disconnect(communication_error("shardstep: " + difference), difference);
      }
      fail<communication_error>(difference);
    }
  }

  /// What each rank brought to the latest comparison.
  [[nodiscard]] std::span<const call_digest> digests() const { return digests_; }
  [[nodiscard]] std::uint64_t comparisons() const { return comparisons_; }

  /// Runs `move` once its transfers are known to match the other ranks', or to find out that they
  /// do not before any wrong byte arrives. `order` may be null.
  void run_transfers(const call_digest& mine, comparison when, agreed_order* order,
                     function_ref<void()> move) {
    if (serial_worker* worker = worker_of(ranks_)) {
      worker->wait();  // Another optimizer's transfers may be queued, and use the same order.
    }
    latch_.check();
    if (when != comparison::never) {
      if (when == comparison::always || order == nullptr || !order->expects(mine.tag())) {
        compare(mine);
      }
      if (order != nullptr) {
        order->append(mine.tag());
      }
    }
    std::exception_ptr strayed;
    guard(mine.calls.latest, [&] {
      try {
        move();
      } catch (const rank_strayed&) {
        strayed = std::current_exception();
      }
    });
    if (strayed) {
      compare(mine);  // This meets the other rank's call, and throws with the difference.
      guard(mine.calls.latest, [&] { std::rethrow_exception(strayed); });
    }
  }

  /// Runs `work`, which communicates for `call`. If it throws, the ranks are left at unknown
  /// places, so this trips the latch and wakes the ranks that are waiting.
  void guard(const collective_call& call, function_ref<void()> work) {
    const auto in_context = [&](const error& cause) {
      return concat(cause.what(), " (rank ", ranks_.rank(), " was ", describe(model_, call), ")");
    };
    latch_.check();
    try {
      work();
    } catch (const failed_elsewhere& cause) {
      latch_.trip(health::disconnected,
                  std::make_exception_ptr(failed_elsewhere(in_context(cause))));
    } catch (const communication_error& cause) {
      disconnect(communication_error(in_context(cause)), cause.what());
    } catch (...) {
      latch_.trip(health::disconnected, std::current_exception());
      abort_if_possible(ranks_, describe_current_exception());
    }
    latch_.check();
  }

 private:
  /// Its size is odd, so that a gather of the caller's own is refused and not taken for a digest.
  using message = std::array<std::byte, sizeof(call_digest) + 3>;

  void disconnect(const communication_error& failure, std::string_view reason) {
    latch_.trip(health::disconnected, std::make_exception_ptr(failure));
    abort_if_possible(ranks_, reason);
  }

  void gather_digests(const call_digest& mine) {
    message sent{};
    std::memcpy(sent.data(), &mine, sizeof mine);
    gather_into(ranks_, sent, messages_);
    for (std::size_t rank = 0; rank < digests_.size(); ++rank) {
      std::memcpy(static_cast<void*>(&digests_[rank]), messages_[rank].data(), sizeof mine);
    }
  }

  /// Whether the ranks parted only in calls that are waiting here, so that all can go on.
  [[nodiscard]] bool nothing_changed() const {
    return std::ranges::all_of(digests_, [&first = digests_[0]](const call_digest& its) {
      return its.waiting != 0 && its.optimizer == first.optimizer &&
             its.calls.count == first.calls.count &&
             its.calls.earlier_hash == first.calls.earlier_hash;
    });
  }

  /// Collective. Describes where the ranks parted. Ranks in different teams learn of that at
  /// different calls, so a log that is only shorter than the others is no difference. Where there
  /// is no other, this describes the latest calls of rank `odd` and rank 0.
  [[nodiscard]] std::string first_difference(std::size_t odd) const {
    const auto elsewhere = std::ranges::find_if(
        digests_, [&](const call_digest& its) { return its.optimizer != digests_[0].optimizer; });
    if (elsewhere != digests_.end()) {
      odd = static_cast<std::size_t>(elsewhere - digests_.begin());
    } else if (std::string found = describe_first_fork(); !found.empty()) {
      return found;
    }
    return describe_difference(model_, {odd, digests_[odd].calls.latest},
                               {0, digests_[0].calls.latest});
  }

  /// Collective. The first place at which two logs have different calls; empty if there is none.
  [[nodiscard]] std::string describe_first_fork() const {
    const auto length = [&](std::size_t rank) { return digests_[rank].calls.count; };
    const auto everyone = std::views::iota(std::size_t{0}, digests_.size());
    const std::vector<collective_call> longest = calls_of(std::ranges::max(everyone, {}, length));
    const auto mine = log_.first(length(static_cast<std::size_t>(ranks_.rank())));
    const auto own_fork = std::ranges::mismatch(mine, longest).in1;
    const std::size_t fork = std::ranges::min(gather_values(
        ranks_,
        own_fork == mine.end() ? SIZE_MAX : static_cast<std::size_t>(own_fork - mine.begin())));
    const auto calls = gather_values(ranks_, fork < mine.size() ? mine[fork] : collective_call{});
    std::optional<ranks_call> first;
    for (const std::size_t rank : everyone) {
      if (fork < length(rank) && first && calls[rank] != first->call) {
        return describe_difference(model_, {rank, calls[rank]}, *first);
      }
      if (fork < length(rank) && !first) {
        first = {rank, calls[rank]};
      }
    }
    return {};
  }

  /// Collective. Gives every rank the log of one.
  [[nodiscard]] std::vector<collective_call> calls_of(std::size_t rank) const {
    std::vector<collective_call> calls(digests_[rank].calls.count);
    if (std::cmp_equal(rank, ranks_.rank())) {
      std::ranges::copy(log_.first(calls.size()), calls.begin());
    }
    ranks_.broadcast(as_writable_bytes(std::span{calls}), static_cast<int>(rank));
    return calls;
  }

  const layout& model_;
  communicator_ref ranks_;
  const call_log& log_;
  failure_latch& latch_;
  std::vector<call_digest> digests_;
  std::vector<message> messages_;
  std::atomic<std::uint64_t> comparisons_ = 0;
};

}  // namespace shardstep::detail
