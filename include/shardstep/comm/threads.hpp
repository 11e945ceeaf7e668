#pragma once

#include <algorithm>
#include <chrono>
#include <concepts>
#include <condition_variable>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/rendezvous.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep {

struct thread_options {
  /// How long a rank waits for the others before all of them get an error.
  std::chrono::duration<double> timeout = std::chrono::minutes{10};
};

/// A rank that is a thread of this process. Destroying it tells the others that it has left.
class thread_communicator {
  using offers = std::span<const detail::rendezvous::offer>;

 public:
  /// One communicator for each of `ranks` threads that the caller runs. See also `run_ranks`.
  [[nodiscard]] static std::vector<thread_communicator> create(int ranks,
                                                               thread_options options = {}) {
    if (ranks < 1) {
      detail::fail("the number of ranks is ", ranks, "; give at least 1");
    }
    detail::check_timeout(options.timeout);
    // The clock counts nanoseconds in 64 bits, so an endless timeout would wrap into the past.
    const std::chrono::duration<double> longest = std::chrono::years{100};
    const auto size = static_cast<std::size_t>(ranks);
    const auto shared =
        std::make_shared<detail::rendezvous>(size, std::min(options.timeout, longest));
    std::vector<thread_communicator> all;
    all.reserve(size);
    for (std::size_t rank = 0; rank < size; ++rank) {
      all.push_back(thread_communicator(shared, rank));
    }
    return all;
  }

  thread_communicator(thread_communicator&&) noexcept = default;
  thread_communicator(const thread_communicator&) = delete;
  thread_communicator& operator=(thread_communicator&&) = delete;
  thread_communicator& operator=(const thread_communicator&) = delete;
  ~thread_communicator() {
    if (shared_) {
      worker_->stop();
      shared_->close(detail::concat("rank ", rank_,
                                    " has already finished; every rank must make the same calls"));
    }
  }

  [[nodiscard]] int rank() const { return static_cast<int>(rank_); }
  [[nodiscard]] int size() const { return static_cast<int>(shared_->size()); }
  [[nodiscard]] int ranks_in_process() const { return size(); }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    detail::check_all_gather(shared_->size(), mine.size(), all.size());
    collect({{"all_gather", mine.size()}, mine.data()}, all);
    detail::copy_bytes(mine.data(), all.subspan(rank_ * mine.size(), mine.size()));
  }

  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    detail::check_all_to_all(shared_->size(), from.size(), stride, to.size());
    collect({{"all_to_all", to.size() / shared_->size(), stride}, from.data()}, to);
  }

  void broadcast(std::span<std::byte> bytes, int root) {
    detail::check_root(size(), root);
    const auto source = static_cast<std::size_t>(root);
    worker_->wait();
    shared_->meet(rank_, {{"broadcast", bytes.size(), source}, bytes.data()},
                  [&](offers all) { detail::copy_bytes(all[source].data, bytes); });
  }

  /// Makes every rank's waiting and later calls throw, with this reason.
  void abort(std::string_view reason) {
    shared_->close_after_failure(detail::describe_failure(rank_, reason));
  }

  friend detail::rendezvous& meeting_place_of(thread_communicator& rank) { return *rank.shared_; }
  friend detail::serial_worker& serial_worker_of(thread_communicator& rank) {
    return *rank.worker_;
  }

 private:
  thread_communicator(std::shared_ptr<detail::rendezvous> shared, std::size_t rank)
      : shared_(std::move(shared)), rank_(rank) {}

  /// Fills slot r of `to` from this rank's multiple of the stride in what each other rank r offers.
  void collect(const detail::rendezvous::offer& mine, std::span<std::byte> to) {
    const std::size_t bytes = mine.call.bytes;
    worker_->wait();
    shared_->meet(rank_, mine, [&](offers all) {
      for (std::size_t r = 0; r < all.size() && bytes > 0; ++r) {
        if (r != rank_) {
          detail::copy_bytes(all[r].data + rank_ * mine.call.argument,
                             to.subspan(r * bytes, bytes));
        }
      }
    });
  }

  std::shared_ptr<detail::rendezvous> shared_;
  std::size_t rank_;
  std::shared_ptr<detail::serial_worker> worker_ = std::make_shared<detail::serial_worker>();
};

namespace detail {

/// How the ranks of one `run_ranks` ended.
class rank_endings {
 public:
  explicit rank_endings(std::size_t ranks) : ended_(ranks) {}

  /// Keeps the exception that is being handled. An echo of another rank's failure is only a
  /// fallback, even if it got here first.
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

  /// A thread cannot be stopped, nor left behind with references to the caller's stack.
  void end_process_unless_all_end(std::chrono::duration<double> patience, std::string_view cause) {
    std::unique_lock lock(mutex_);
    const auto running = [&] {
      return name_ranks(ended_.size(), [&](std::size_t rank) { return !ended_[rank]; });
    };
    if (!changed_.wait_for(lock, patience, [&] { return running().empty(); })) {
      print_line(concat(cause, "\nshardstep: ", running(), " did not return within ",
                        patience.count(), " s of that, so the process ends here"));
      static_cast<void>(std::fflush(stdout));
      std::_Exit(EXIT_FAILURE);
    }
  }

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

}  // namespace detail

/// Runs `work(communicator)` as each of `ranks` ranks, rank 0 on the calling thread, and returns
/// when all have. If one throws, the others get a `communication_error` that names it, and the
/// first exception is rethrown here. If a stalled rank then never returns, this prints the error
/// and ends the process with status 1.
template <std::invocable<thread_communicator&> Work>
void run_ranks(int ranks, Work work, thread_options options = {}) {
  std::vector<thread_communicator> communicators = thread_communicator::create(ranks, options);
  detail::rank_endings endings(communicators.size());
  const auto run = [&](std::size_t rank) {
    thread_communicator self = std::move(communicators[rank]);
    const auto fail_rank = [&](bool is_echo) {
      const std::string cause = detail::describe_current_exception();
      endings.keep_exception(is_echo);
      self.abort(cause);
      endings.mark_ended(rank);
      endings.end_process_unless_all_end(meeting_place_of(self).time_to_leave(), cause);
    };
    try {
      work(self);
      endings.mark_ended(rank);
      // The work may have caught its error, and the stalled rank is still out there.
      if (const std::string stall = meeting_place_of(self).stall(); !stall.empty()) {
        endings.end_process_unless_all_end(detail::moment_to_unwind, "shardstep: " + stall);
      }
    } catch (const detail::failed_elsewhere&) {
      fail_rank(true);
    } catch (...) {
      fail_rank(false);
    }
  };
  {
    std::vector<std::jthread> others;
    others.reserve(communicators.size());
    for (std::size_t rank = 1; rank < communicators.size(); ++rank) {
      try {
        others.emplace_back(run, rank);
      } catch (const std::system_error& failure) {
        communicators[rank].abort("its thread did not start");
        for (std::size_t unstarted = rank; unstarted <= communicators.size(); ++unstarted) {
          endings.mark_ended(unstarted % communicators.size());
        }
        detail::fail<resource_error>("cannot start a thread for rank ", rank, " of ", ranks, ": ",
                                     failure.what(), "; use fewer ranks");
      }
    }
    run(0);
  }
  endings.rethrow_any();
}

}  // namespace shardstep
