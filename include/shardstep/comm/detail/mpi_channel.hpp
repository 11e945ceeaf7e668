#pragma once

// The collectives of `mpi_communicator`, with their timeouts and checks.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/comm/detail/mpi_exit_notices.hpp>
#include <shardstep/comm/detail/mpi_support.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/blocks.hpp>

namespace shardstep::detail {

/// The timeout for constructing a communicator. Ranks start at different times and connect on first
/// use, so a short timeout is extended.
inline std::chrono::duration<double> start_up_timeout(std::chrono::duration<double> timeout) {
  return std::max<std::chrono::duration<double>>(timeout, std::chrono::seconds{30});
}

/// Collectives made of messages between pairs of ranks. MPI's own collectives cannot be cancelled,
/// do not notice mismatched calls, and cannot say which rank is missing. A call has three parts:
///
///   open      Every rank sends a `call_packet` to every other, and all compare them.
///   transfer  The data moves, unless it fitted in the packets.
///   complete  The call fails if another rank gave up on it, since that rank may have freed the
///             buffer from which this one was reading.
///
/// After any failure the channel is closed, the other ranks are told why, and every call throws.
/// Only `interrupt` may be called while another thread is using the channel.
class mpi_channel {
 public:
  /// `own` is a communicator that nothing else uses.
  mpi_channel(MPI_Comm own, std::chrono::duration<double> timeout, std::size_t largest_message)
      : comm_(own), timeout_(timeout), largest_message_(largest_message) {}

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] MPI_Comm comm() const { return comm_; }

  /// The first call. It checks that every rank is there, with the same `largest_message`.
  void connect() {
    run({"construction", largest_message_}, {}, [] {});
  }

  // These three are a `communicator`'s collectives. `call` comes from checking their arguments.

  void all_gather(const call_signature& call, std::span<const std::byte> mine,
                  std::span<std::byte> all) {
    const auto slot = [&](std::size_t r) { return all.subspan(r * call.bytes, call.bytes); };
    if (call.bytes > sizeof(call_packet::payload)) {
      all_to_all(call, mine.data(), all);  // Its stride is 0, so all ranks get the same bytes.
      copy_bytes(mine.data(), slot(rank_));
      return;
    }
    run(call, mine, [&] {
      for (std::size_t r = 0; r < size_; ++r) {
        copy_bytes(packets_[r].payload.data(), slot(r));
      }
    });
  }

  void all_to_all(const call_signature& call, const std::byte* from, std::span<std::byte> to) {
    run_transfer(call, [&](std::size_t peer) {
      return route{from + peer * call.argument, to.data() + peer * call.bytes};
    });
  }

  void broadcast(const call_signature& call, std::span<std::byte> bytes) {
    run_transfer(call, [&, root = call.argument](std::size_t peer) {
      return route{rank_ == root ? bytes.data() : nullptr, peer == root ? bytes.data() : nullptr};
    });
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
      closed_because_ = interrupted_ ? interruption_ : std::move(reason);
      notices_.send({calls_completed_, !call_name_.empty(), timed_out()}, closed_because_);
      withdraw_requests();
    }
  }

  /// Call it after `close`. Whether every rank has left between two calls, so that no message is
  /// under way and the MPI communicator can be freed.
  [[nodiscard]] bool has_ended_cleanly() {
    return notices_.exchanged() && !notices_.someone_broke_off();
  }

  /// Call it after `close`. Waits until every other rank has closed its channel, or throws.
  void wait_for_exit_notices() {
    const std::string earlier_failure = timed_out() ? ": " + closed_because_ : "";
    for (patient_poll poll; !notices_.exchanged(); poll.pause()) {
      if (poll.waited() > time_to_leave(timeout_, timed_out())) {
        fail<communication_error>("rank ", rank_, " is in MPI_Finalize, but ",
                                  notices_.silent_ranks(),
                                  " did not finish in time, so the job ends here", earlier_failure);
      }
    }
  }

 private:
  /// What this rank sends to one other, and where it receives from it. Null where it does not.
  struct route {
    const std::byte* from;
    std::byte* to;
  };

  static constexpr int packet_tag = 0;
  static constexpr int data_tag = 1;
  /// Many MPI transports move only a fragment for each poll, so a rank never sleeps while data is
  /// moving. It may while it waits for the others to join.
  static constexpr auto keep_spinning = std::chrono::duration<double>::max();
  static constexpr std::chrono::duration<double> spin_briefly{200e-6};

  [[nodiscard]] bool timed_out() const { return timed_out_ || notices_.someone_timed_out(); }

  /// Runs the three parts of a call. `payload` travels in this rank's packet.
  template <class Transfer>
  void run(const call_signature& call, std::span<const std::byte> payload, Transfer transfer) {
    try {
      require_open();
      call_name_ = call.name;
      open(call, payload);
      transfer();
      require_open();
      ++calls_completed_;
      call_name_ = {};
    } catch (const mpi_failure& failure) {
      give_up(describe_failure(rank_, failure.what()));
    }
  }

  /// Runs a call that moves `call.bytes` bytes along `route_to(peer)` for every other rank.
  template <class RouteTo>
  void run_transfer(const call_signature& call, RouteTo route_to) {
    run(call, {}, [&] {
      moving_data_ = true;
      for_each_chunk({0, call.bytes}, largest_message_, [&](index_range chunk) {
        post(data_tag, chunk.size(), chunk.size(), [&](std::size_t peer) {
          const route whole = route_to(peer);
          return route{whole.from == nullptr ? nullptr : whole.from + chunk.begin,
                       whole.to == nullptr ? nullptr : whole.to + chunk.begin};
        });
        await(" stopped in the middle of ", " for ", keep_spinning);
      });
      moving_data_ = false;
    });
  }

  /// Closes the channel, and throws the first reason for which it was closed.
  [[noreturn]] void give_up(std::string reason) {
    close(std::move(reason));
    fail<communication_error>(closed_because_);
  }

  void require_open() {
    if (!closed_because_.empty()) {
      fail<communication_error>(closed_because_);
    }
    if (interrupted_) {
      give_up(interruption_);
    }
    if (const char* reason = notices_.reason_to_fail(calls_completed_ + 1)) {
      give_up(reason);
    }
  }

  void open(const call_signature& signature, std::span<const std::byte> payload) {
    packets_[rank_] = call_packet::of(signature, payload);
    post(packet_tag, offsetof(call_packet, payload) + payload.size(), sizeof(call_packet),
         [&](std::size_t peer) {
           return route{reinterpret_cast<const std::byte*>(&packets_[rank_]),
                        reinterpret_cast<std::byte*>(&packets_[peer])};
         });
    await(" did not join ", " within ", spin_briefly);
    if (std::string mismatch = describe_mismatch(packets_); !mismatch.empty()) {
      give_up(std::move(mismatch));
    }
  }

  /// Starts a receive from and a send to every other rank. Each rank begins with its own neighbour,
  /// so that no rank is everyone's first target.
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

  /// Waits for all that was posted. `verb` and `preposition` word the error of a timeout.
  void await(std::string_view verb, std::string_view preposition,
             std::chrono::duration<double> spin) {
    const auto patience = calls_completed_ == 0 ? start_up_timeout(timeout_) : timeout_;
    for (patient_poll poll(spin); !all_done(); poll.pause()) {
      require_open();
      if (poll.waited() > patience) {
        timed_out_ = true;
        give_up(concat(name_ranks(size_, [&](std::size_t r) { return is_waiting_for(r); }), verb,
                       call_name_, preposition, patience.count(),
                       " s; if that is only slowness, raise the timeout"));
      }
    }
  }

  /// Tests each request by itself. MPICH treats a failure in MPI_Testsome as fatal, whatever the
  /// communicator's error handler says, and this way the error can name the peer.
  bool all_done() {
    bool all = true;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      int done = 1;
      if (requests_[i] != MPI_REQUEST_NULL) {
        if (const int result = MPI_Test(&requests_[i], &done, MPI_STATUS_IGNORE);
            result != MPI_SUCCESS) {
          check_mpi(result, concat("the message ", i < size_ ? "from" : "to", " rank ", i % size_));
        }
      }
      all = all && done != 0;
    }
    return all;
  }

  [[nodiscard]] bool is_waiting_for(std::size_t peer) const {
    return requests_[peer] != MPI_REQUEST_NULL || requests_[size_ + peer] != MPI_REQUEST_NULL;
  }

  /// Cancels what it can. A send cannot be cancelled, nor can a receive that has begun. That is
  /// harmless for packets, which live as long as MPI does, but not for the caller's buffers.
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
    if (moving_data_ && !done) {
      buffers_abandoned = true;
    }
  }

  MPI_Comm comm_;
  std::chrono::duration<double> timeout_;
  std::size_t largest_message_;
  std::size_t rank_ = mpi_rank(comm_);
  std::size_t size_ = mpi_size(comm_);
  std::vector<call_packet> packets_ = std::vector<call_packet>(size_);
  /// A receive from each rank, then a send to each.
  std::vector<MPI_Request> requests_ = std::vector<MPI_Request>(2 * size_, MPI_REQUEST_NULL);
  mpi_exit_notices notices_{comm_};
  std::uint64_t calls_completed_ = 0;
  std::string_view call_name_;  ///< Empty between calls.
  std::string closed_because_;
  std::string interruption_;
  std::atomic_flag interruption_claimed_;
  std::atomic<bool> interrupted_ = false;
  bool moving_data_ = false;
  bool timed_out_ = false;
};

}  // namespace shardstep::detail
