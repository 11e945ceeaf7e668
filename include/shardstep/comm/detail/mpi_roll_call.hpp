#pragma once

// How MPI ranks find out which of them has stalled, since MPI's collectives cannot say.

#include <cstddef>
#include <vector>

#include <mpi.h>

#include <shardstep/comm/detail/mpi_support.hpp>

namespace shardstep::detail {

/// A rank that has waited too long tells all others that it is present, and each rank that hears
/// that while it waits does the same. Those that stay silent are not waiting, so they are the
/// cause. The communicator is closed afterwards, so there is only ever one roll call.
class mpi_roll_call {
 public:
  explicit mpi_roll_call(MPI_Comm own) : comm_(own), is_present_(mpi_size(own)) {}

  [[nodiscard]] bool is_present(std::size_t rank) const { return is_present_[rank]; }

  void report_present() {
    const std::size_t rank = mpi_rank(comm_);
    for (std::size_t peer = 0; peer < is_present_.size() && !is_present_[rank]; ++peer) {
      if (peer != rank) {
        MPI_Request request = MPI_REQUEST_NULL;
        check_mpi(MPI_Isend(nullptr, 0, MPI_BYTE, static_cast<int>(peer), tag, comm_, &request),
                  "MPI_Isend");
        check_mpi(MPI_Request_free(&request), "MPI_Request_free");
      }
    }
    is_present_[rank] = true;
  }

  /// Takes in the other ranks' reports, and answers the first. It does not wait.
  void listen() {
    while (const auto peer =
               receive_if_arrived(comm_, tag, [](std::size_t) { return std::span<std::byte>{}; })) {
      is_present_[*peer] = true;
      report_present();
    }
  }

 private:
  static constexpr int tag = 3;

  MPI_Comm comm_;
  std::vector<bool> is_present_;
};

}  // namespace shardstep::detail
