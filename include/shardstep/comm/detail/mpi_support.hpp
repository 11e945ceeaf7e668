#pragma once

// Small helpers around MPI: checked calls, and waiting with a deadline.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <span>
#include <string_view>
#include <thread>

#include <mpi.h>

#include <shardstep/core/error.hpp>
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

/// MPI itself returned an error.
class mpi_failure : public communication_error {
 public:
  using communication_error::communication_error;
};

inline void check_mpi(int result, std::string_view call) {
  if (result != MPI_SUCCESS) {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(result, text.data(), &length);
    fail<mpi_failure>(call, " gave ", text.data());
  }
}

/// Ends every process of the job with status 1. MPICH's launcher drops the output that it has not
/// forwarded when the abort reaches it, so the ranks' last words get a head start.
[[noreturn]] inline void abort_mpi_job() {
  std::this_thread::sleep_for(std::chrono::milliseconds{250});
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

inline std::size_t mpi_rank(MPI_Comm comm) {
  int rank = 0;
  check_mpi(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  return static_cast<std::size_t>(rank);
}

inline std::size_t mpi_size(MPI_Comm comm) {
  int size = 0;
  check_mpi(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  return static_cast<std::size_t>(size);
}

/// If a small message with this tag has arrived, receives it into `room_for(sender)`, and returns
/// the sender.
template <class RoomFor>
std::optional<std::size_t> receive_if_arrived(MPI_Comm comm, int tag, RoomFor room_for) {
  int arrived = 0;
  MPI_Status status;
  check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, comm, &arrived, &status), "MPI_Iprobe");
  if (arrived == 0) {
    return std::nullopt;
  }
  const auto sender = static_cast<std::size_t>(status.MPI_SOURCE);
  const std::span<std::byte> room = room_for(sender);
  check_mpi(MPI_Recv(room.data(), static_cast<int>(room.size()), MPI_BYTE, status.MPI_SOURCE, tag,
                     comm, MPI_STATUS_IGNORE),
            "MPI_Recv");
  return sender;
}

/// Paces a loop that polls. It spins at first, and then sleeps for a sixteenth of the time so far,
/// so that a long wait leaves the core to others and still ends promptly.
class patient_poll {
  using seconds = std::chrono::duration<double>;

 public:
  explicit patient_poll(seconds spin = seconds{0}) : spin_(spin) {}

  [[nodiscard]] seconds waited() const { return waited_; }

  void pause(bool may_sleep = true) {
    if (!may_sleep || waited_ < spin_) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited_ / 16, seconds{1e-3}));
    }
    waited_ = timer_.waited();
  }

 private:
  seconds spin_;
  seconds waited_{0};
  awake_timer timer_;
};

/// Whether `request` completes within `patience`.
inline bool completes_within(MPI_Request& request, std::chrono::duration<double> patience) {
  for (patient_poll poll; poll.waited() <= patience; poll.pause()) {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    if (done != 0) {
      return true;
    }
  }
  return false;
}

/// Collective. Whether every rank comes within `patience`, and says that it `ended_well`.
inline bool all_ended_well(MPI_Comm comm, bool ended_well, std::chrono::duration<double> patience) {
  static int all = 0;  // MPI may still write to it after a timeout.
  all = ended_well ? 1 : 0;
  MPI_Request request = MPI_REQUEST_NULL;
  return MPI_Iallreduce(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_MIN, comm, &request) == MPI_SUCCESS &&
         completes_within(request, patience) && all == 1;
}

}  // namespace shardstep::detail
