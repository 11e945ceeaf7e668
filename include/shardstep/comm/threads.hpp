#pragma once

// Ranks that are threads of one process.

#include <chrono>
#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/function_ref.hpp>
#include <shardstep/system/home_process.hpp>

namespace shardstep {

struct thread_options {
  /// How long a rank waits for the others before all of them get an error.
  std::chrono::duration<double> timeout = std::chrono::minutes{10};
};

/// A `communicator` whose ranks are threads, which copy straight from each other's memory. If the
/// ranks make different calls, or one fails, leaves or stalls, the calls of all of them throw a
/// `communication_error` that names it.
class thread_communicator {
 public:
  /// Makes one communicator for each of `ranks` threads, in rank order. The caller starts the
  /// threads; `run_ranks` does both.
  [[nodiscard]] static std::vector<thread_communicator> create(int ranks,
                                                               thread_options options = {});

  /// It can be moved to its thread before it is used, but not copied or assigned.
  thread_communicator(thread_communicator&&) noexcept = default;
  /// Tells the other ranks that this one has left, so that they do not wait for it.
  ~thread_communicator();

  /// This thread's rank, from 0.
  [[nodiscard]] int rank() const { return static_cast<int>(rank_); }
  /// The number of ranks.
  [[nodiscard]] int size() const { return static_cast<int>(size_); }
  /// The number of ranks that share this process's CPUs, which is all of them.
  [[nodiscard]] int ranks_in_process() const { return size(); }

  /// Collective. Slot r of `all` gets rank r's `mine`.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all);
  /// Collective. Slot r of `to` gets what rank r holds at `rank() * stride` in its `from`. This
  /// rank's own slot is left as it is.
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to);
  /// Collective. Every rank gets the root's bytes.
  void broadcast(std::span<std::byte> bytes, int root);

  /// Makes every rank's waiting and later calls throw, with this reason. Any thread may call it.
  void abort(std::string_view reason);

 private:
  friend detail::rendezvous& meeting_place_of(thread_communicator& self) { return *self.shared_; }
  friend detail::transport& own_transport_of(thread_communicator& self) { return *self.transport_; }
  friend detail::serial_worker& serial_worker_of(thread_communicator& self) {
    return *self.worker_;
  }

  thread_communicator(std::shared_ptr<detail::rendezvous> shared, std::size_t rank);

  /// Returns the meeting place once the transfers that were queued have finished with it.
  detail::rendezvous& take_turn();

  /// Fills slot r of `to` from this rank's multiple of the stride in each other rank r's `from`.
  void collect(const detail::call_signature& call, const std::byte* from, std::span<std::byte> to);

  std::size_t rank_;
  std::size_t size_;
  std::shared_ptr<detail::rendezvous> shared_;
  std::shared_ptr<detail::serial_worker> worker_;
  std::unique_ptr<detail::transport> transport_;
  detail::home_process home_;
};

namespace detail {
void run_on_threads(int ranks, function_ref<void(thread_communicator&)> work,
                    thread_options options);
}  // namespace detail

/// Runs `work(communicator)` as each of `ranks` ranks, rank 0 on the calling thread, and returns
/// when all have. If one throws, the others get a `communication_error` that names it, and the
/// first exception is rethrown here. If a stalled rank then never returns, this prints the error
/// and ends the process with status 1.
template <std::invocable<thread_communicator&> Work>
void run_ranks(int ranks, Work work, thread_options options = {}) {
  detail::run_on_threads(ranks, work, options);
}

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_THREADS)
#include <shardstep/comm/detail/threads.ipp>
#endif
