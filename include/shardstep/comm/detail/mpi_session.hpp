#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>

#include <mpi.h>

#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/mpi_channel.hpp>
#include <shardstep/comm/detail/mpi_support.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep::detail {

[[noreturn]] inline void abort_mpi_job() {
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

/// What an `mpi_communicator` owns. It lasts until MPI_Finalize, because a rank leaves without
/// waiting for the others, and its messages are still under way then.
class mpi_session {
 public:
  /// Collective.
  static std::shared_ptr<mpi_session> open(MPI_Comm borrowed, std::chrono::duration<double> timeout,
                                           std::size_t largest_message) {
    // Ranks start at different times, and connect on first use.
    const auto start_up =
        std::max<std::chrono::duration<double>>(timeout, std::chrono::seconds{30});
    auto session =
        std::make_shared<mpi_session>(duplicate(borrowed, start_up), timeout, largest_message);
    finish_in_finalize(session);
    session->channel.set_timeout(start_up);
    session->channel.call({"construction", largest_message}, {}, [] {});
    session->channel.set_timeout(timeout);
    return session;
  }

  mpi_session(MPI_Comm own, std::chrono::duration<double> timeout, std::size_t largest_message)
      : comm(own),
        channel(own, largest_message),
        worker(std::make_shared<serial_worker>(obstacle_to_threads())),
        timeout_(timeout) {}

  /// Ends the second thread and tells the other ranks, unless that has happened.
  void leave(std::string_view how) noexcept {
    worker->stop();
    channel.close(concat("rank ", channel.rank(), how));
  }

  static constexpr std::string_view finished =
      " has already finished; every rank must make the same calls";

  MPI_Comm comm;
  mpi_channel channel;
  std::shared_ptr<serial_worker> worker;

 private:
  static MPI_Comm duplicate(MPI_Comm borrowed, std::chrono::duration<double> patience) {
    auto own = std::make_unique<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(borrowed, own.get(), &request), "MPI_Comm_idup");
    if (!completes_within(request, patience)) {
      own.release();  // NOLINT(bugprone-unused-return-value): MPI may yet write to it
      fail<communication_error>("rank ", mpi_rank(borrowed), " waited ", patience.count(),
                                " s for the others to construct their mpi_communicator; every "
                                "rank of the MPI_Comm must");
    }
    check_mpi(MPI_Comm_set_errhandler(*own, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    return *own;
  }

  static std::string obstacle_to_threads() {
    int level = MPI_THREAD_SINGLE;
    check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
    return level == MPI_THREAD_MULTIPLE
               ? ""
               : "overlap calls MPI from a second thread, which this process has not allowed; "
                 "start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE, or set overlap to false";
  }

  /// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while MPI still works.
  static void finish_in_finalize(const std::shared_ptr<mpi_session>& session) {
    using owner = std::shared_ptr<mpi_session>;
    const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* value, void* /*extra*/) {
      const std::unique_ptr<owner> held(static_cast<owner*>(value));
      (*held)->finish();
      return MPI_SUCCESS;
    };
    int key = MPI_KEYVAL_INVALID;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
              "MPI_Comm_create_keyval");
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, new owner(session)), "MPI_Comm_set_attr");
    check_mpi(MPI_Comm_free_keyval(&key), "MPI_Comm_free_keyval");
  }

  /// The rest of MPI_Finalize would wait for a stalled rank for ever.
  void finish() noexcept {
    const std::string earlier_failure = channel.timed_out() ? channel.closed_because() : "";
    leave(finished);
    try {
      for (patient_poll poll; !channel.farewells().exchanged(); poll.pause()) {
        if (poll.waited() > time_to_leave(timeout_, channel.timed_out())) {
          fail<communication_error>("rank ", channel.rank(), " is in MPI_Finalize, but ",
                                    channel.farewells().silent_ranks(),
                                    " did not finish in time, so the job ends here",
                                    earlier_failure.empty() ? "" : ": ", earlier_failure);
        }
      }
    } catch (const error& failure) {
      print_line(failure.what());
      abort_mpi_job();
    }
  }

  std::chrono::duration<double> timeout_;
};

}  // namespace shardstep::detail
