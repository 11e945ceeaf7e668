#pragma once

// A store's transfer queue, with the lockstep's checks around whatever goes through it. This is why
// no store or exchange has to deal with failure.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include <shardstep/zero/detail/device/transfer_queue.hpp>
#include <shardstep/zero/detail/engine/setup.hpp>
#include <shardstep/zero/detail/lockstep/lockstep.hpp>

namespace shardstep::detail {

/// Which of the `traffic_counters` a transfer adds to.
enum class traffic_kind : std::uint8_t { weights, gradients };

class checked_queue {
 public:
  checked_queue(lockstep& ranks, const engine_setup& setup, std::size_t events = 0)
      : lockstep_(ranks), queue_(setup.device.make_queue(setup, events)) {}

  /// The queue itself, for whatever involves neither other ranks nor files.
  transfer_queue* operator->() const { return queue_.get(); }
  transfer_queue& operator*() const { return *queue_; }

  /// Makes the compute stream wait for all transfers so far, or for those up to an event.
  void await() const {
    lockstep_.timed([&] { queue_->wait(stream::compute); });
  }
  void await(std::size_t event) const {
    lockstep_.timed([&] { queue_->wait(stream::compute, event); });
  }

  /// Blocks the calling thread until all transfers so far are done.
  void synchronize() const {
    lockstep_.timed([&] { queue_->synchronize(); });
  }

  /// Collective. Queues `move`, whose transfers send `bytes` in all. It may run later, on another
  /// thread, so it must capture by value.
  template <class Move>
  void transfer(traffic_kind kind, std::size_t bytes, const Move& move) const {
    count(kind, bytes);
    submit_checked(if_any_unchecked(), move);
  }

  /// The same for `read(ranks, digests)`, which has to hear from every rank before it can start.
  /// The comparison of calls serves for that, and brings each rank's `news`.
  template <class Read>
  void transfer_in_place(std::size_t bytes, std::int64_t news, const Read& read) const {
    count(traffic_kind::gradients, bytes);
    submit_checked(
        comparison::always, [read, &all = lockstep_] { read(all.ranks(), all.checker_.digests()); },
        news);
  }

  /// Collective. Checks the calls as a transfer would, and waits for that.
  void check_calls() const {
    submit_checked(if_any_unchecked(), [] {});
    await();
  }

  /// Queues `work` on this rank's files, as `transfer` does.
  template <class Work>
  void queue_file_work(const Work& work) const {
    submit([&ranks = lockstep_, work] { ranks.use_files(work); });
  }

  /// For a GPU's streams: `work` on this rank's files, as a task that never throws. If `work`
  /// fails, or the optimizer has failed already, the task runs `instead`, and a later call throws.
  template <class Work, class Instead>
  [[nodiscard]] std::function<void()> as_file_task(Work work, Instead instead) const {
    return [&ranks = lockstep_, work, instead] {
      bool is_done = false;
      try {
        ranks.use_files([&] {
          work();
          is_done = true;
        });
      } catch (...) {  // NOLINT(bugprone-empty-catch): the latch has the failure
      }
      if (!is_done) {
        instead();
      }
    };
  }

  /// Runs `work` on this rank's files now, once no queued work can be using them.
  void use_files(function_ref<void()> work) const {
    queue_->synchronize();
    lockstep_.use_files(work);
  }

  /// See `lockstep::communicate`.
  void communicate(function_ref<void(communicator_ref)> work) const {
    lockstep_.communicate([&] { work(lockstep_.ranks()); });
  }

 private:
  void count(traffic_kind kind, std::size_t bytes) const {
    traffic_counters& traffic = lockstep_.traffic_;
    (kind == traffic_kind::weights ? traffic.weight_bytes : traffic.gradient_bytes) += bytes;
    ++traffic.transfers;
  }

  /// A fault in a file is shared in a comparison, so with files there is one for every transfer.
  [[nodiscard]] comparison if_any_unchecked() const {
    if (lockstep_.uses_files_) {
      return comparison::always;
    }
    return lockstep_.has_unchecked_calls_ ? comparison::unless_agreed : comparison::never;
  }

  template <class Move>
  void submit_checked(comparison when, const Move& move, std::int64_t news = 0) const {
    call_digest mine = lockstep_.digest_to_compare(false);
    mine.news = news;
    submit([&checker = lockstep_.checker_, mine, when, order = queue_->order(), move] {
      checker.run_transfers(mine, when, order, move);
    });
  }

  /// All ranks learn of lost state at the same point, so the communicator is still in order. That
  /// failure therefore stays in the latch, where any other also ends the transfer thread.
  template <class Task>
  void submit(const Task& task) const {
    lockstep_.timed([&] {
      queue_->submit([&latch = lockstep_.latch_, task] {
        try {
          task();
        } catch (const io_error&) {
          if (latch.state() != health::state_lost) {
            throw;
          }
        }
      });
    });
  }

  lockstep& lockstep_;
  std::unique_ptr<transfer_queue> queue_;
};

}  // namespace shardstep::detail
