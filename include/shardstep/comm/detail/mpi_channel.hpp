#pragma once

// The calls of an `mpi_communicator` and the transfers of its optimizers, under one deadline.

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

#include <shardstep/comm/detail/mpi_exit_notices.hpp>
#include <shardstep/comm/detail/mpi_roll_call.hpp>
#include <shardstep/comm/detail/mpi_support.hpp>
#include <shardstep/comm/detail/transport.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/function_ref.hpp>

namespace shardstep::detail {

/// The timeout for constructing a communicator. Ranks start at different times and connect on first
/// use, so a short timeout is extended.
inline std::chrono::duration<double> start_up_timeout(std::chrono::duration<double> timeout) {
  return std::max<std::chrono::duration<double>>(timeout, std::chrono::seconds{30});
}

/// MPI's collectives cannot be cancelled, do not notice mismatched calls, and cannot say which rank
/// is missing. So a call has three parts:
///
///   open      Every rank sends a `call_packet` to every other, and all compare them. A `transfer`
///             leaves this out, and instead watches for the packet of a rank that has strayed.
///   move      The data moves, unless it fitted in the packets.
///   complete  The call fails if another rank gave up on it, since that rank may have freed the
///             buffer from which this one was reading.
///
/// After any failure the channel is closed, the other ranks are told why, and every call throws.
/// Only `interrupt` may be called while another thread is using the channel.
class mpi_channel {
 public:
  /// What this rank sends to one other, and where it receives from it. Null where it does not.
  struct route {
    const std::byte* from;
    std::byte* to;
  };

  /// Collectives may be under way in so many lanes. Lane number `lanes` is for one that is finished
  /// at once.
  static constexpr std::size_t lanes = 8;

  /// `own` is a communicator that nothing else uses.
  mpi_channel(MPI_Comm own, std::chrono::duration<double> timeout, std::size_t largest_message)
      : comm_(own), timeout_(timeout), largest_message_(largest_message) {}

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  [[nodiscard]] std::size_t largest_message() const { return largest_message_; }

  /// The first call. It checks that every rank is there, with the same `largest_message`.
  void connect() {
    call({"construction", largest_message_}, [] {});
  }

  /// Collective. Runs `move` as a call of the communicator.
  void call(const call_signature& signature, function_ref<void()> move) {
    run(signature.name, [&] {
      open(signature, {});
      move();
    });
  }

  /// Collective. Runs `move` as a `transfer`.
  void transfer(std::string_view name, function_ref<void()> move) { run(name, move); }

  /// Collective. An `all_gather` of no more than fits in a packet.
  void gather_small(const call_signature& signature, std::span<const std::byte> mine,
                    std::span<std::byte> all) {
    run(signature.name, [&] {
      open(signature, mine);
      for (std::size_t r = 0; r < size_; ++r) {
        copy_bytes(packets_[r].payload.data(), all.subspan(r * mine.size(), mine.size()));
      }
    });
  }

  /// Within a call or a transfer: begins a collective on `team`, by `start(request)`. A transfer
  /// must not use `comm()`, on which a call may yet have to say where the ranks parted.
  void start_collective(std::size_t lane, MPI_Comm team, bool have_all_joined,
                        function_ref<int(MPI_Request*)> start) {
    collective_requests& mine = collectives_.at(lane);
    mine.is_transfer = team != comm_;
    if (!have_all_joined) {
      check_mpi(MPI_Ibarrier(team, &mine.joined), "MPI_Ibarrier");
    }
    check_mpi(start(&mine.moved), call_name_);
  }

  void finish_collective(std::size_t lane) {
    collective_requests& mine = collectives_.at(lane);
    await([&] {
      const bool has_joined = is_complete(mine.joined);
      if (is_complete(mine.moved) && has_joined) {
        return progress::done;
      }
      if (mine.is_transfer && someone_has_strayed()) {
        withdraw_requests();
        call_name_ = {};
        throw rank_strayed();
      }
      return has_joined ? progress::moving : progress::waiting;
    });
  }

  /// Within a call or a transfer: moves `bytes` along `route_to(peer)` for every other rank.
  void run_in_pairs(std::size_t bytes, function_ref<route(std::size_t)> route_to) {
    moving_data_ = true;
    for_each_chunk({0, bytes}, largest_message_, [&](index_range chunk) {
      post(data_tag, chunk.size(), chunk.size(), [&](std::size_t peer) {
        const route whole = route_to(peer);
        return route{whole.from == nullptr ? nullptr : whole.from + chunk.begin,
                     whole.to == nullptr ? nullptr : whole.to + chunk.begin};
      });
      await([&] { return all_done() ? progress::done : progress::moving; });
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
      closed_because_ = interrupted_ ? interruption_ : std::move(reason);
      notices_.send({calls_completed_, !call_name_.empty() || has_withdrawn_, timed_out()},
                    closed_because_);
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
  /// Many MPI transports move only a fragment for each poll, so a rank never sleeps while data is
  /// `moving`. It may while it is `waiting` for the others to join.
  enum class progress : std::uint8_t { waiting, moving, done };

  struct collective_requests {
    /// A barrier for which no data waits. It only tells when the data is sure to be moving.
    MPI_Request joined = MPI_REQUEST_NULL;
    MPI_Request moved = MPI_REQUEST_NULL;
    bool is_transfer = false;
  };

  static constexpr int packet_tag = 0;
  static constexpr int data_tag = 1;
  static constexpr std::chrono::duration<double> spin_briefly{200e-6};

  [[nodiscard]] bool timed_out() const { return timed_out_ || notices_.someone_timed_out(); }

  void run(std::string_view name, function_ref<void()> parts) {
    try {
      require_open();
      call_name_ = name;
      parts();
      require_open();
      ++calls_completed_;
      call_name_ = {};
    } catch (const mpi_failure& failure) {
      give_up(describe_failure(rank_, failure.what()));
    }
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
    packets_[rank_] = call_packet::of(signature, calls_completed_, payload);
    post(packet_tag, offsetof(call_packet, payload) + payload.size(), sizeof(call_packet),
         [&](std::size_t peer) {
           return route{
               reinterpret_cast<const std::byte*>(&packets_[rank_]),
               came_early_[peer] ? nullptr : reinterpret_cast<std::byte*>(&packets_[peer])};
         });
    await([&] { return all_done() ? progress::done : progress::waiting; });
    came_early_.assign(size_, false);
    earliest_opening_ = UINT64_MAX;
    if (std::string mismatch = describe_mismatch(packets_); !mismatch.empty()) {
      give_up(std::move(mismatch));
    }
  }

  /// Whether a rank has opened a call in place of this transfer or of an earlier one. A packet may
  /// also be from a rank that is ahead, so it is kept for the next `open`.
  bool someone_has_strayed() {
    const auto packet_of = [&](std::size_t peer) {
      return as_writable_bytes(std::span{&packets_[peer], 1});
    };
    while (const auto peer = receive_if_arrived(comm_, packet_tag, packet_of)) {
      came_early_[*peer] = true;
      earliest_opening_ = std::min(earliest_opening_, packets_[*peer].position);
    }
    return earliest_opening_ <= calls_completed_;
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

  /// Polls `look` until it is done, a rank has failed, or the time is up.
  void await(function_ref<progress()> look) {
    const auto patience = calls_completed_ == 0 ? start_up_timeout(timeout_) : timeout_;
    patient_poll poll(spin_briefly);
    for (progress now = look(); now != progress::done; now = look()) {
      require_open();
      if (poll.waited() > spin_briefly) {
        roll_call_.listen();
      }
      if (poll.waited() > patience) {
        time_out(now, patience);
      }
      poll.pause(now == progress::waiting);
    }
  }

  [[noreturn]] void time_out(progress reached, std::chrono::duration<double> patience) {
    timed_out_ = true;
    roll_call_.report_present();
    std::string silent = "?";
    for (patient_poll poll; !silent.empty() && poll.waited() < time_to_answer(patience);
         poll.pause()) {
      require_open();
      roll_call_.listen();
      silent = name_ranks(size_, [&](std::size_t r) { return !roll_call_.is_present(r); });
    }
    if (silent.empty()) {
      give_up(concat("every rank is waiting, so the network may be down: ", call_name_,
                     " did not end", within(patience)));
    }
    give_up(
        reached == progress::waiting
            ? concat(silent, " did not join ", call_name_, within(patience))
            : concat(silent, " stopped in the middle of ", call_name_, within(patience, " for ")));
  }

  bool is_complete(MPI_Request& request) const {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), call_name_);
    return done != 0;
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

  /// Cancels what it can. A send or a collective cannot be cancelled, nor can a receive that has
  /// begun. That is harmless for packets, which live as long as MPI does, but not for the caller's
  /// buffers.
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
    const auto is_pending = [](const collective_requests& each) {
      return each.moved != MPI_REQUEST_NULL;
    };
    if ((moving_data_ && !done) ||
        std::ranges::any_of(std::exchange(collectives_, {}), is_pending)) {
      buffers_abandoned = true;
    }
    has_withdrawn_ = true;
    moving_data_ = false;
  }

  MPI_Comm comm_;
  std::chrono::duration<double> timeout_;
  std::size_t largest_message_;
  std::size_t rank_ = mpi_rank(comm_);
  std::size_t size_ = mpi_size(comm_);
  std::vector<call_packet> packets_ = std::vector<call_packet>(size_);
  /// A receive from each rank, then a send to each.
  std::vector<MPI_Request> requests_ = std::vector<MPI_Request>(2 * size_, MPI_REQUEST_NULL);
  std::array<collective_requests, lanes + 1> collectives_{};
  /// The packets that arrived during a transfer, and the least of their positions.
  std::vector<bool> came_early_ = std::vector<bool>(size_);
  std::uint64_t earliest_opening_ = UINT64_MAX;
  mpi_exit_notices notices_{comm_};
  mpi_roll_call roll_call_{comm_};
  std::uint64_t calls_completed_ = 0;
  std::string_view call_name_;  ///< Empty between calls.
  std::string closed_because_;
  std::string interruption_;
  std::atomic_flag interruption_claimed_;
  std::atomic<bool> interrupted_ = false;
  bool moving_data_ = false;
  bool has_withdrawn_ = false;
  bool timed_out_ = false;
};

}  // namespace shardstep::detail
