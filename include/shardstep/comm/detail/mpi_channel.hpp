#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <mpi.h>

#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/mpi_exit_notices.hpp>
#include <shardstep/comm/detail/mpi_support.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>

namespace shardstep::detail {

/// Collectives made of messages between pairs of ranks. MPI's own cannot be given up on, do not
/// notice mismatched calls, and cannot say which rank is missing. A call here has three parts:
///
///   open      every rank sends a `call_packet` to every other, and all compare them
///   transfer  the data, unless it fitted in the packets
///   complete  a last look for ranks that gave up on this call, whose buffers may have been freed
///
/// After any failure the channel is closed, the other ranks are told why, and every call throws.
class mpi_channel {
 public:
  /// What passes between this rank and one other. Null where nothing does.
  struct route {
    const std::byte* from;
    std::byte* to;
  };

  /// `own` is a communicator that nothing else uses.
  mpi_channel(MPI_Comm own, std::size_t largest_message)
      : comm_(own),
        rank_(mpi_rank(own)),
        size_(mpi_size(own)),
        largest_message_(largest_message),
        packets_(size_),
        requests_(2 * size_, MPI_REQUEST_NULL),
        completed_requests_(requests_.size()),
        farewells_(own) {}

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] const std::string& closed_because() const { return closed_because_; }
  [[nodiscard]] bool timed_out() const { return timed_out_ || farewells_.someone_timed_out(); }
  [[nodiscard]] bool holds_buffers() const { return holds_buffers_; }
  [[nodiscard]] mpi_exit_notices& farewells() { return farewells_; }

  void set_timeout(std::chrono::duration<double> timeout) { timeout_ = timeout; }

  /// Runs the parts of one call. `payload` is for `packet_of`; `transfer` may call `move`.
  template <class Transfer>
  void call(const call_signature& signature, std::span<const std::byte> payload,
            Transfer transfer) {
    try {
      require_open();
      call_name_ = signature.name;
      open(signature, payload);
      transfer();
      require_open();
      ++calls_completed_;
    } catch (const mpi_failure& failure) {
      close(concat("rank ", rank_, " failed: ", failure.what()));
      require_open();
    }
  }

  [[nodiscard]] const call_packet& packet_of(std::size_t rank) const { return packets_[rank]; }

  /// Moves `bytes` bytes along `route_to(peer)` for every other rank.
  template <class RouteTo>
  void move(std::size_t bytes, RouteTo route_to) {
    moving_data_ = true;
    for_each_chunk({0, bytes}, largest_message_, [&](index_range chunk) {
      post(data_tag, chunk.size(), chunk.size(), [&](std::size_t peer) {
        const route whole = route_to(peer);
        return route{whole.from == nullptr ? nullptr : whole.from + chunk.begin,
                     whole.to == nullptr ? nullptr : whole.to + chunk.begin};
      });
      await("stopped in the middle of ", " for ", keep_spinning);
    });
    moving_data_ = false;
  }

  /// Asks a call that is running on another thread to give up. Any thread may call it.
  void interrupt(std::string reason) {
    if (!interruption_claimed_.test_and_set()) {
      interruption_ = std::move(reason);
      interrupted_ = true;
    }
  }

  /// Tells the other ranks that this one makes no further call. Only the first reason counts.
  void close(std::string reason) noexcept {
    if (closed_because_.empty()) {
      closed_because_ = std::move(reason);
      farewells_.send(calls_completed_, timed_out(), closed_because_);
      withdraw_requests();
    }
  }

 private:
  static constexpr int packet_tag = 0;
  static constexpr int data_tag = 1;
  /// Some transports move data only while both sides poll, so a transfer is slow to start sleeping.
  static constexpr std::chrono::duration<double> keep_spinning{1.0};
  static constexpr std::chrono::duration<double> spin_briefly{200e-6};

  void require_open() {
    if (closed_because_.empty()) {
      if (interrupted_) {
        close(interruption_);
      } else if (const char* reason = farewells_.reason_to_fail(calls_completed_ + 1)) {
        close(reason);
      }
    }
    if (!closed_because_.empty()) {
      fail<communication_error>(closed_because_);
    }
  }

  void open(const call_signature& signature, std::span<const std::byte> payload) {
    packets_[rank_] = call_packet::of(signature, payload);
    post(packet_tag, offsetof(call_packet, payload) + payload.size(), sizeof(call_packet),
         [&](std::size_t peer) {
           return route{reinterpret_cast<const std::byte*>(&packets_[rank_]),
                        reinterpret_cast<std::byte*>(&packets_[peer])};
         });
    await("did not join ", " within ", spin_briefly);
    if (std::string mismatch = describe_mismatch(packets_); !mismatch.empty()) {
      close(std::move(mismatch));
      require_open();
    }
  }

  /// Each rank starts with its own neighbour, so that no rank is everyone's first target.
  template <class RouteTo>
  void post(int tag, std::size_t sent, std::size_t received, RouteTo route_to) {
    for (std::size_t distance = 1; distance < size_; ++distance) {
      const std::size_t peer = (rank_ + size_ - distance) % size_;
      if (std::byte* to = route_to(peer).to) {
        check_mpi(MPI_Irecv(to, static_cast<int>(received), MPI_BYTE, static_cast<int>(peer), tag,
                            comm_, &requests_[peer]),
                  "MPI_Irecv");
      }
    }
    for (std::size_t distance = 1; distance < size_; ++distance) {
      const std::size_t peer = (rank_ + distance) % size_;
      if (const std::byte* from = route_to(peer).from) {
        check_mpi(MPI_Isend(from, static_cast<int>(sent), MPI_BYTE, static_cast<int>(peer), tag,
                            comm_, &requests_[size_ + peer]),
                  "MPI_Isend");
      }
    }
  }

  void await(std::string_view verb, std::string_view preposition,
             std::chrono::duration<double> spin) {
    for (patient_poll poll(spin); !all_done(); poll.pause()) {
      require_open();
      if (poll.waited() > timeout_) {
        timed_out_ = true;
        close(concat(awaited_ranks(), " ", verb, call_name_, preposition, timeout_.count(),
                     " s; if that is only slowness, raise the timeout"));
        require_open();
      }
    }
  }

  bool all_done() {
    int count = 0;
    check_mpi(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                           completed_requests_.data(), MPI_STATUSES_IGNORE),
              "MPI_Testsome");
    return std::all_of(requests_.begin(), requests_.end(),
                       [](MPI_Request request) { return request == MPI_REQUEST_NULL; });
  }

  [[nodiscard]] std::string awaited_ranks() const {
    return name_ranks(size_, [&](std::size_t peer) {
      return requests_[peer] != MPI_REQUEST_NULL || requests_[size_ + peer] != MPI_REQUEST_NULL;
    });
  }

  /// A send cannot be recalled, nor can a receive that has begun. Packets live as long as MPI does,
  /// so only the caller's data is at stake.
  void withdraw_requests() noexcept {
    bool done = false;
    try {
      for (MPI_Request& receive : std::span{requests_}.first(size_)) {
        if (receive != MPI_REQUEST_NULL) {
          check_mpi(MPI_Cancel(&receive), "MPI_Cancel");
        }
      }
      patient_poll poll(spin_briefly);
      while (!(done = all_done()) && moving_data_ && poll.waited().count() < 0.1) {
        poll.pause();
      }
    } catch (const mpi_failure&) {
      done = false;
    }
    holds_buffers_ = moving_data_ && !done;
  }

  MPI_Comm comm_;
  std::size_t rank_;
  std::size_t size_;
  std::size_t largest_message_;
  std::chrono::duration<double> timeout_{};
  std::vector<call_packet> packets_;
  /// A receive from each rank, then a send to each.
  std::vector<MPI_Request> requests_;
  std::vector<int> completed_requests_;
  mpi_exit_notices farewells_;
  std::uint64_t calls_completed_ = 0;
  std::string_view call_name_;
  std::string closed_because_;
  std::string interruption_;
  std::atomic_flag interruption_claimed_;
  std::atomic<bool> interrupted_ = false;
  bool moving_data_ = false;
  bool timed_out_ = false;
  bool holds_buffers_ = false;
};

}  // namespace shardstep::detail
