#pragma once

// How an optimizer's tensors move: by the collectives of MPI or NCCL, or by copies between threads.
// It needs no header of theirs.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

class agreed_order;

/// The ranks of a job, divided into teams of `size` members that are `stride` apart, as one rank
/// sees them. Every rank makes each transfer at the same point, in its own team.
struct team {
  std::size_t rank;
  std::size_t stride;
  std::size_t size;

  /// This rank's place in its team, and the rank that has some place.
  [[nodiscard]] std::size_t index() const { return rank / stride % size; }
  [[nodiscard]] std::size_t member(std::size_t place) const {
    return rank - (index() * stride) + (place * stride);
  }

  friend bool operator==(const team&, const team&) = default;
};

enum class collective : std::uint8_t { all_gather, all_to_all, reduce_scatter };

/// What a `reduce_scatter` adds.
enum class summand : std::uint8_t { fp32, bf16, fp16 };

/// Slots that lie anywhere in memory, which only threads and MPI take.
struct scattered_slots {
  std::byte* const* starts = nullptr;
  /// The bytes of each slot that earlier rounds have moved.
  std::size_t skipped = 0;

  [[nodiscard]] bool empty() const { return starts == nullptr; }
  [[nodiscard]] std::byte* operator[](std::size_t place) const { return starts[place] + skipped; }
};

/// One collective in a team. Slot k of a buffer starts at `k * stride`, and is `runs` runs of
/// `bytes` each, which start `run_stride` apart.
///
/// - `all_gather`: slot k of `to` gets slot 0 of member k's `from`, which may be that very slot.
/// - `all_to_all`: `to` gets this rank's slot of each member's `from`, all runs end to end.
///   With one run, the place of this rank's own may be left as it is.
/// - `reduce_scatter`: `to` gets the mean of this rank's slot over the members, in any order.
struct transfer {
  collective kind;
  team among;
  const std::byte* from;
  std::byte* to;
  std::size_t bytes;
  std::size_t stride = bytes;
  std::size_t runs = 1;
  std::size_t run_stride = 0;
  summand type = summand::fp32;
  /// Whether it is a later round of the same work, for which the team has already come together.
  bool is_later_round = false;
  /// If there are any, they take the place of an `all_gather`'s `to` or an `all_to_all`'s `from`.
  /// Then there is one run, and an `all_gather`'s `from` is this rank's slot.
  scattered_slots scattered{};

  [[nodiscard]] transfer in_round_from(std::size_t first_element) const {
    transfer round = *this;
    round.is_later_round = first_element > 0;
    return round;
  }

  [[nodiscard]] std::string_view name() const {
    constexpr std::array names{"all_gather", "all_to_all", "reduce_scatter"};
    return names.at(static_cast<std::size_t>(kind));
  }

  /// Where, in its `from`, a member has a run for member `receiver`.
  [[nodiscard]] std::size_t source(std::size_t receiver, std::size_t run) const {
    return (kind == collective::all_gather ? 0 : receiver * stride) + (run * run_stride);
  }
  /// Where a run from member `sender` goes.
  [[nodiscard]] std::byte* target(std::size_t sender, std::size_t run) const {
    return to + (kind == collective::all_gather ? (sender * stride) + (run * run_stride)
                                                : ((sender * runs) + run) * bytes);
  }

  /// Calls `copy(offset in the sender's from, target)` for each run that this rank needs from it.
  template <class Copy>
  void for_each_run(std::size_t sender, Copy copy) const {
    const bool has_own = kind == collective::all_gather ? from == target(sender, 0) : runs == 1;
    if (has_own && sender == among.index()) {
      return;
    }
    for (std::size_t run = 0; run < runs; ++run) {
      copy(source(among.index(), run), target(sender, run));
    }
  }
};

/// Thrown by a transfer when some rank has made a call on the communicator instead. The transfer
/// has brought no bytes from that rank, and the communicator can still tell where the ranks parted.
class rank_strayed : public communication_error {
 public:
  rank_strayed() : communication_error("shardstep: a rank has left the agreed order of calls") {}
};

/// Its transfers do not compare the ranks' calls, so the caller must know that they match: see "The
/// order of collectives" in docs/design-notes.md.
class transport {
 public:
  virtual ~transport() = default;

  /// Collective, before a team's first transfer. Sets up all that a collective of this `kind`
  /// needs, on buffers of up to so many `bytes`, so that its memory is taken before the fit is
  /// checked.
  virtual void prepare(team /*among*/, collective /*kind*/, std::size_t /*bytes*/) {}
  /// Collective. The same for broadcasts, and for `send_to_first` from the first `senders` ranks.
  virtual void prepare_to_read(std::size_t /*senders*/) {}

  /// Collective. On a GPU it is only queued on `stream`, a cudaStream_t, and the buffers are in use
  /// until that stream has passed it. Only a transport that `reduces` takes a `reduce_scatter`, and
  /// on the CPU only in fp32.
  virtual void run(const transfer& what, void* stream) = 0;
  [[nodiscard]] virtual bool reduces() const { return false; }

  /// Collective. The same in two halves, between which other transfers may run. Each that is under
  /// way has a `lane` of its own, below `lanes()`.
  virtual void start(const transfer& what, std::size_t /*lane*/, void* stream) {
    run(what, stream);
  }
  virtual void finish(std::size_t /*lane*/) {}
  [[nodiscard]] virtual std::size_t lanes() const { return 1; }

  /// Null if the transport cannot throw `rank_strayed`, so that every call must be compared first.
  [[nodiscard]] virtual agreed_order* order() { return nullptr; }

  /// Collective, on host memory. Gives rank 0 the bytes of `sender`, or returns false on every rank
  /// if a broadcast would do as well.
  virtual bool send_to_first(std::span<std::byte> /*bytes*/, std::size_t /*sender*/) {
    return false;
  }

  /// Called repeatedly while the host waits for a GPU's stream. Throws if a rank has failed, or if
  /// `waited` is past the timeout.
  virtual void check_progress(std::chrono::duration<double> /*waited*/) {}
};

}  // namespace shardstep::detail
