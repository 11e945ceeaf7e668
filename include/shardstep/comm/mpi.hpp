#pragma once

#include <chrono>
#include <climits>
#include <concepts>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <mpi.h>

#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/mpi_session.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep {

struct mpi_options {
  /// How long a rank waits for the others before all of them get an error.
  std::chrono::duration<double> timeout = std::chrono::minutes{10};
  /// Longer transfers go in pieces, because MPI counts in `int`. It never changes a result.
  std::size_t largest_message = std::size_t{1} << 30U;
};

/// Ranks over a duplicate of the caller's MPI communicator, so that the caller's own messages never
/// meet ours. Destroying it tells the others that this rank has left, and does not wait for them.
///
/// A rank that stops in the middle of a transfer leaves MPI holding that call's buffers. Optimizers
/// then never free theirs. With buffers of your own, make MPI_Abort your next MPI call.
class mpi_communicator {
  using route = detail::mpi_channel::route;

 public:
  /// Collective.
  explicit mpi_communicator(MPI_Comm borrowed, mpi_options options = {})
      : session_(detail::mpi_session::open(checked(borrowed, options), options.timeout,
                                           options.largest_message)) {}

  mpi_communicator(const mpi_communicator&) = delete;
  mpi_communicator(mpi_communicator&&) = delete;
  mpi_communicator& operator=(const mpi_communicator&) = delete;
  mpi_communicator& operator=(mpi_communicator&&) = delete;
  ~mpi_communicator() {
    session_->leave(std::uncaught_exceptions() > exceptions_at_start_
                        ? " failed with an exception; its own error says why"
                        : detail::mpi_session::finished);
  }

  [[nodiscard]] int rank() const { return static_cast<int>(channel().rank()); }
  [[nodiscard]] int size() const { return static_cast<int>(channel().size()); }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    detail::check_all_gather(channel().size(), mine.size(), all.size());
    const std::size_t bytes = mine.size();
    if (bytes > sizeof(detail::call_packet::payload)) {
      collect({"all_gather", bytes}, mine.data(), all);
      detail::copy_bytes(mine.data(), all.subspan(channel().rank() * bytes, bytes));
      return;
    }
    call({"all_gather", bytes}, mine, [&] {
      for (std::size_t r = 0; r < channel().size(); ++r) {
        detail::copy_bytes(channel().packet_of(r).payload.data(), all.subspan(r * bytes, bytes));
      }
    });
  }

  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    detail::check_all_to_all(channel().size(), from.size(), stride, to.size());
    collect({"all_to_all", to.size() / channel().size(), stride}, from.data(), to);
  }

  void broadcast(std::span<std::byte> bytes, int root) {
    detail::check_root(size(), root);
    const auto source = static_cast<std::size_t>(root);
    call({"broadcast", bytes.size(), source}, {}, [&] {
      channel().move(bytes.size(), [&](std::size_t peer) {
        return route{root == rank() ? bytes.data() : nullptr,
                     peer == source ? bytes.data() : nullptr};
      });
    });
  }

  /// Makes every rank's waiting and later calls throw, with this reason. Any thread may call it.
  void abort(std::string_view reason) {
    const std::string text = detail::describe_failure(channel().rank(), reason);
    channel().interrupt(text);
    session_->worker->drain();
    const std::scoped_lock lock(in_call_);
    channel().close(text);
  }

  friend detail::serial_worker& serial_worker_of(mpi_communicator& ranks) {
    return *ranks.session_->worker;
  }
  friend MPI_Comm duplicate_of(const mpi_communicator& ranks) { return ranks.session_->comm; }

 private:
  static MPI_Comm checked(MPI_Comm borrowed, const mpi_options& options) {
    int started = 0;
    int ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (started == 0 || ended != 0) {
      detail::fail(
          "MPI is not running; make the mpi_communicator between MPI_Init_thread and "
          "MPI_Finalize, or use run_mpi");
    }
    int between_groups = 0;
    if (borrowed != MPI_COMM_NULL) {
      detail::check_mpi(MPI_Comm_test_inter(borrowed, &between_groups), "MPI_Comm_test_inter");
    }
    if (borrowed == MPI_COMM_NULL || between_groups != 0) {
      detail::fail("the MPI_Comm is ", between_groups != 0 ? "an intercommunicator" : "null",
                   "; give an ordinary one that has this rank");
    }
    detail::check_timeout(options.timeout);
    if (options.largest_message == 0 || options.largest_message > INT_MAX) {
      detail::fail("largest_message is ", options.largest_message, "; give 1 to ", INT_MAX);
    }
    return borrowed;
  }

  [[nodiscard]] detail::mpi_channel& channel() const { return session_->channel; }

  template <class Transfer>
  void call(const detail::call_signature& signature, std::span<const std::byte> payload,
            Transfer transfer) {
    session_->worker->wait();
    const std::scoped_lock lock(in_call_);
    try {
      channel().call(signature, payload, transfer);
    } catch (const communication_error&) {
      if (channel().holds_buffers()) {
        detail::buffers_abandoned = true;
      }
      throw;
    }
  }

  /// Sends each other rank what lies at its multiple of the stride, and fills its slot of `to`.
  void collect(const detail::call_signature& signature, const std::byte* from,
               std::span<std::byte> to) {
    const std::size_t bytes = signature.bytes;
    const std::size_t stride = signature.argument;
    call(signature, {}, [&] {
      channel().move(bytes, [&](std::size_t peer) {
        return route{from + peer * stride, to.data() + peer * bytes};
      });
    });
  }

  std::shared_ptr<detail::mpi_session> session_;
  std::mutex in_call_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// Starts MPI, runs `work(communicator)` as this process's rank of MPI_COMM_WORLD, and finalizes
/// MPI. If `work` throws, this does not return: it prints the error, passes it to the other ranks,
/// gives them a moment to unwind, and ends the whole job with status 1.
template <std::invocable<mpi_communicator&> Work>
void run_mpi(Work work, mpi_options options = {}) {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) {
    detail::fail("run_mpi starts MPI, but it has been started; make an mpi_communicator instead");
  }
  int level = MPI_THREAD_SINGLE;
  detail::check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level),
                    "MPI_Init_thread");

  std::optional<mpi_communicator> ranks;
  try {
    work(ranks.emplace(MPI_COMM_WORLD, options));
  } catch (...) {
    const std::string reason = detail::describe_current_exception();
    detail::print_line(detail::concat("rank ", detail::mpi_rank(MPI_COMM_WORLD), ": ", reason));
    if (ranks) {
      ranks->abort(reason);
      MPI_Request all_unwound = MPI_REQUEST_NULL;
      if (!detail::buffers_abandoned &&
          MPI_Ibarrier(duplicate_of(*ranks), &all_unwound) == MPI_SUCCESS) {
        static_cast<void>(detail::completes_within(all_unwound, detail::moment_to_unwind));
      }
    }
    detail::abort_mpi_job();
  }
  ranks.reset();
  detail::check_mpi(MPI_Finalize(), "MPI_Finalize");
}

}  // namespace shardstep
