#pragma once

// The life of an `mpi_communicator`, from its construction until every rank has left it.

#include <atomic>
#include <chrono>
#include <climits>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include <shardstep/comm/detail/mpi_transport.hpp>
#include <shardstep/system/home_process.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep::detail {

/// What an `mpi_communicator` owns. It outlasts that object, because a rank leaves without waiting
/// for the others, and its messages are still under way then.
class mpi_session final : public mpi_transport {
 public:
  /// Collective. Hand it to `mpi_sessions` next.
  mpi_session(MPI_Comm borrowed, std::chrono::duration<double> timeout, std::size_t largest_message)
      : mpi_transport(
            duplicate(checked(borrowed, timeout, largest_message), start_up_timeout(timeout)),
            timeout, largest_message) {}

  [[nodiscard]] std::unique_lock<std::mutex> take_turn() override {
    home.require_home("communicator");
    worker->wait();
    return std::unique_lock(in_call_);
  }

  /// Interrupts any call that is under way, and closes the channel. Any thread may call it. Closing
  /// sends messages, so a thread that may not call MPI leaves that to the next call or to `leave`.
  void abort(const std::string& reason) {
    if (home.is_away()) {
      return;
    }
    channel.interrupt(reason);
    if (any_thread_may_call_ || std::this_thread::get_id() == builder_) {
      worker->drain();
      const std::scoped_lock lock(in_call_);
      channel.close(reason);
    }
  }

  /// Ends the second thread, and tells the other ranks how this one left unless they know already.
  void leave(std::string_view how) noexcept {
    worker->stop();
    channel.close(concat("rank ", channel.rank(), how));
  }

  /// After `leave`, waits until every rank has left, and ends the job if one does not. Without
  /// this, MPI_Finalize would wait for a stalled rank for ever.
  void wait_for_all_to_leave() noexcept {
    try {
      channel.wait_for_exit_notices();
    } catch (const error& failure) {
      print_line(failure.what());
      abort_mpi_job();
    }
  }

  home_process home;
  std::shared_ptr<serial_worker> worker = std::make_shared<serial_worker>(
      any_thread_may_call()
          ? ""
          : "overlap calls MPI from a second thread, which this process has not allowed; start MPI "
            "with MPI_Init_thread and MPI_THREAD_MULTIPLE, or set overlap to false");
  /// Set once its `mpi_communicator` has been destroyed.
  std::atomic<bool> released = false;

 private:
  static MPI_Comm checked(MPI_Comm borrowed, std::chrono::duration<double> timeout,
                          std::size_t largest_message) {
    int started = 0;
    int ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (started == 0 || ended != 0) {
      fail("MPI is not running; make the ranks between MPI_Init_thread and MPI_Finalize, ",
           "or in C++ use run_mpi");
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

  static bool any_thread_may_call() {
    int level = MPI_THREAD_SINGLE;
    check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
    return level == MPI_THREAD_MULTIPLE;
  }

  bool any_thread_may_call_ = any_thread_may_call();
  std::thread::id builder_ = std::this_thread::get_id();
  std::mutex in_call_;
};

}  // namespace shardstep::detail
