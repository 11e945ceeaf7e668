#pragma once

// How an MPI rank tells the others that it has left, so that they do not wait for it.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <mpi.h>

#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/mpi_support.hpp>

namespace shardstep::detail {

/// Each rank's last message to every other: how many calls it completed, and why it makes no more.
/// Sending never waits. A notice makes only those calls fail that its sender did not complete, so a
/// rank may leave while slower ranks are still finishing their last call.
class mpi_exit_notices {
 public:
  /// Where a rank stood when it left.
  struct position {
    std::uint64_t calls_completed;
    bool within_a_call;
    bool timed_out;
  };

  explicit mpi_exit_notices(MPI_Comm own)
      : comm_(own),
        rank_(mpi_rank(own)),
        heard_from_(mpi_size(own)),
        sends_(heard_from_.size(), MPI_REQUEST_NULL) {
    heard_from_[rank_] = true;
    listen();
  }

  // It cannot be copied or moved, because MPI holds the addresses of the messages.
  mpi_exit_notices(const mpi_exit_notices&) = delete;
  mpi_exit_notices& operator=(const mpi_exit_notices&) = delete;

  /// Sends this rank's notice. Errors are ignored: a rank that misses it runs into its timeout.
  void send(position left_at, std::string_view reason) noexcept {
    mine_ = {
        left_at.calls_completed, left_at.within_a_call ? 1U : 0U, left_at.timed_out ? 1U : 0U, {}};
    someone_broke_off_ = someone_broke_off_ || left_at.within_a_call;
    reason.copy(mine_.reason.data(), mine_.reason.size() - 1);
    for (std::size_t peer = 0; peer < sends_.size(); ++peer) {
      if (peer != rank_) {
        MPI_Isend(&mine_, sizeof mine_, MPI_BYTE, static_cast<int>(peer), tag, comm_,
                  &sends_[peer]);
      }
    }
    static_cast<void>(all_sent());
  }

  /// The reason of a rank that left before completing this call, or null. Calls count from 1.
  [[nodiscard]] const char* reason_to_fail(std::uint64_t call) {
    receive();
    return earliest_ && earliest_->calls_completed < call ? earliest_->reason.data() : nullptr;
  }

  [[nodiscard]] bool someone_timed_out() const { return someone_timed_out_; }
  [[nodiscard]] bool someone_broke_off() const { return someone_broke_off_; }

  /// Whether this rank's notices have all been sent and every other rank's has arrived.
  [[nodiscard]] bool exchanged() {
    receive();
    return all_sent() && receive_ == MPI_REQUEST_NULL;
  }

  /// Names the ranks whose notices have not arrived.
  [[nodiscard]] std::string silent_ranks() const {
    return name_ranks(heard_from_.size(), [&](std::size_t peer) { return !heard_from_[peer]; });
  }

 private:
  static constexpr int tag = 2;

  struct message {
    std::uint64_t calls_completed;
    std::uint32_t within_a_call;
    std::uint32_t timed_out;
    std::array<char, 1008> reason;
  };

  /// Starts to receive the next notice, unless all have arrived.
  void listen() {
    if (!silent_ranks().empty()) {
      check_mpi(
          MPI_Irecv(&arriving_, sizeof arriving_, MPI_BYTE, MPI_ANY_SOURCE, tag, comm_, &receive_),
          "MPI_Irecv");
    }
  }

  /// Takes in the notices that have arrived, without waiting.
  void receive() {
    while (receive_ != MPI_REQUEST_NULL) {
      int arrived = 0;
      MPI_Status status;
      check_mpi(MPI_Test(&receive_, &arrived, &status), "MPI_Test");
      if (arrived == 0) {
        return;
      }
      if (!earliest_ || arriving_.calls_completed < earliest_->calls_completed) {
        earliest_ = arriving_;
      }
      someone_timed_out_ = someone_timed_out_ || arriving_.timed_out != 0;
      someone_broke_off_ = someone_broke_off_ || arriving_.within_a_call != 0;
      heard_from_[static_cast<std::size_t>(status.MPI_SOURCE)] = true;
      listen();
    }
  }

  bool all_sent() noexcept {
    int done = 0;
    MPI_Testall(static_cast<int>(sends_.size()), sends_.data(), &done, MPI_STATUSES_IGNORE);
    return done != 0;
  }

  MPI_Comm comm_;
  std::size_t rank_;
  std::vector<bool> heard_from_;
  std::vector<MPI_Request> sends_;
  MPI_Request receive_ = MPI_REQUEST_NULL;
  message mine_{};
  message arriving_{};
  std::optional<message> earliest_;  ///< Of the rank that completed the fewest calls.
  bool someone_timed_out_ = false;
  bool someone_broke_off_ = false;
};

}  // namespace shardstep::detail
