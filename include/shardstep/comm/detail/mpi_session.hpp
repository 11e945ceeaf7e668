#pragma once

// The life of an `mpi_communicator`, from its construction until MPI_Finalize.

#include <chrono>
#include <climits>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include <shardstep/comm/detail/mpi_channel.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep::detail {

/// What an `mpi_communicator` owns. It lasts until MPI_Finalize, because a rank leaves without
/// waiting for the others, and its messages are still under way then.
class mpi_session {
 public:
  /// Collective. Call `finish_in_finalize` next.
  mpi_session(MPI_Comm borrowed, std::chrono::duration<double> timeout, std::size_t largest_message)
      : channel(duplicate(checked(borrowed, timeout, largest_message), start_up_timeout(timeout)),
                timeout, largest_message) {}

  /// Keeps the session alive until MPI_Finalize, and has that call `finish`. MPI_Finalize begins by
  /// deleting the attributes of MPI_COMM_SELF while MPI still works, which serves as a callback.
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

  /// Waits for the transfers that are queued on the second thread. The caller may use the channel
  /// while it holds the lock.
  [[nodiscard]] std::unique_lock<std::mutex> take_turn() {
    worker->wait();
    return std::unique_lock(in_call_);
  }

  /// Interrupts any call that is under way, and closes the channel. Any thread may call it.
  void abort(const std::string& reason) {
    channel.interrupt(reason);
    worker->drain();
    const std::scoped_lock lock(in_call_);
    channel.close(reason);
  }

  /// Ends the second thread, and tells the other ranks how this one left unless they know already.
  void leave(std::string_view how) noexcept {
    worker->stop();
    channel.close(concat("rank ", channel.rank(), how));
  }

  mpi_channel channel;
  std::shared_ptr<serial_worker> worker = std::make_shared<serial_worker>(obstacle_to_threads());

 private:
  static MPI_Comm checked(MPI_Comm borrowed, std::chrono::duration<double> timeout,
                          std::size_t largest_message) {
    int started = 0;
    int ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (started == 0 || ended != 0) {
      fail(
          "MPI is not running; make the mpi_communicator between MPI_Init_thread and "
          "MPI_Finalize, or use run_mpi");
    }
    int between_groups = 0;
    if (borrowed != MPI_COMM_NULL) {
      check_mpi(MPI_Comm_test_inter(borrowed, &between_groups), "MPI_Comm_test_inter");
    }
    if (borrowed == MPI_COMM_NULL || between_groups != 0) {
      fail("the MPI_Comm is ", between_groups != 0 ? "an intercommunicator" : "null",
           "; give an ordinary one that has this rank");
    }
    check_timeout(timeout);
    if (largest_message == 0 || largest_message > INT_MAX) {
      fail("largest_message is ", largest_message, "; give 1 to ", INT_MAX);
    }
    return borrowed;
  }

  /// As MPI_Comm_dup, but with a deadline. Errors on the duplicate are returned and not fatal.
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

  /// Why a second thread may not call MPI in this process. Empty if it may.
  static std::string obstacle_to_threads() {
    int level = MPI_THREAD_SINGLE;
    check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
    return level == MPI_THREAD_MULTIPLE
               ? ""
               : "overlap calls MPI from a second thread, which this process has not allowed; "
                 "start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE, or set overlap to false";
  }

  /// Waits until every rank has left, and ends the job if one does not. Without this, the rest of
  /// MPI_Finalize would wait for a stalled rank for ever.
  void finish() noexcept {
    leave(has_finished);
    try {
      channel.wait_for_exit_notices();
    } catch (const error& failure) {
      print_line(failure.what());
      abort_mpi_job();
    }
  }

  std::mutex in_call_;
};

}  // namespace shardstep::detail
