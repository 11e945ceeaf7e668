#pragma once

// Ranks that are MPI processes. Link shardstep::mpi.

#include <chrono>
#include <concepts>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <string_view>

#include <mpi.h>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/function_ref.hpp>

namespace shardstep {

struct mpi_options {
  /// How long a rank waits for the others before all of them get an error.
  std::chrono::duration<double> timeout = std::chrono::minutes{10};
  /// Longer transfers go in pieces, because MPI counts in `int`. It never changes a result.
  std::size_t largest_message = std::size_t{1} << 30U;
};

class mpi_communicator;

namespace detail {
class mpi_session;
void run_on_mpi(function_ref<void(mpi_communicator&)> work, mpi_options options);
}  // namespace detail

/// A `communicator` over MPI. If the ranks make different calls, or one fails, leaves or stalls,
/// the calls of all of them throw a `communication_error` that names it.
///
/// A rank that stops in the middle of a call leaves MPI holding that call's buffers. Optimizers
/// then never free theirs. With buffers of your own, make MPI_Abort your next MPI call.
class mpi_communicator {
 public:
  /// Collective. It works on a duplicate of `borrowed`, so the caller's own messages never meet
  /// ours, and `borrowed` may be freed afterwards. MPI must be running.
  explicit mpi_communicator(MPI_Comm borrowed, mpi_options options = {});
  mpi_communicator(const mpi_communicator&) = delete;
  mpi_communicator& operator=(const mpi_communicator&) = delete;
  /// Tells the other ranks that this one has left, and does not wait for them.
  ~mpi_communicator();

  /// This process's rank in the MPI communicator.
  [[nodiscard]] int rank() const { return static_cast<int>(rank_); }
  /// The number of ranks.
  [[nodiscard]] int size() const { return static_cast<int>(size_); }

  /// Collective. Slot r of `all` gets rank r's `mine`.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all);
  /// Collective. Slot r of `to` gets what rank r holds at `rank() * stride` in its `from`. This
  /// rank's own slot is left as it is.
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to);
  /// Collective. Every rank gets the root's bytes.
  void broadcast(std::span<std::byte> bytes, int root);

  /// Makes every rank's waiting and later calls throw, with this reason. Any thread may call it.
  /// Without MPI_THREAD_MULTIPLE only the constructing thread sends, so if another calls this, the
  /// other ranks learn of it at this rank's next call, or when this object is destroyed.
  void abort(std::string_view reason);

 private:
  friend void detail::run_on_mpi(detail::function_ref<void(mpi_communicator&)> work,
                                 mpi_options options);
  friend detail::transport& own_transport_of(mpi_communicator& ranks) { return *ranks.transport_; }
  friend detail::serial_worker& serial_worker_of(mpi_communicator& ranks) { return *ranks.worker_; }

  std::shared_ptr<detail::mpi_session> session_;
  detail::transport* transport_;   ///< The session itself.
  detail::serial_worker* worker_;  ///< The session owns it.
  std::size_t rank_;
  std::size_t size_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// Starts MPI, runs `work(communicator)` as this process's rank of MPI_COMM_WORLD, and finalizes
/// MPI. If `work` throws, this does not return: it prints the error, passes it to the other ranks,
/// gives them a moment to unwind, and ends the whole job with status 1.
template <std::invocable<mpi_communicator&> Work>
void run_mpi(Work work, mpi_options options = {}) {
  detail::run_on_mpi(work, options);
}

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_MPI)
#include <shardstep/comm/detail/mpi.ipp>
#endif
