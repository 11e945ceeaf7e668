#pragma once

// What the library needs from a transport between ranks, and a reference to any such transport.

#include <concepts>
#include <cstddef>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include <shardstep/comm/detail/transport.hpp>

namespace shardstep {
namespace detail {
class serial_worker;
class rendezvous;
}  // namespace detail

/// Moves bytes between the ranks of a job. It does no arithmetic, so sums have the same order, and
/// the same bits, on every transport. Every rank makes the same calls in the same order, with the
/// same sizes. A call returns when this rank's buffers are its own again, or throws
/// `communication_error`.
///
/// The buffer that receives has one slot for each rank, in rank order.
///
/// - `all_gather(mine, all)`: slot r of `all` gets rank r's `mine`, which may be that very slot.
/// - `all_to_all(from, stride, to)`: slot r of `to` gets what rank r holds at `rank() * stride` in
///   its `from`. Slots are `to.size() / size()` bytes. The rank's own slot may be left as it is.
/// - `broadcast(bytes, root)`: every rank gets the root's bytes.
///
/// If several ranks share a process, and so its CPUs, `ranks_in_process()` says how many. An
/// optional `abort(reason)` makes every rank's calls throw, even one under way on another thread.
template <class C>
concept communicator = requires(C& ranks, std::span<const std::byte> from, std::span<std::byte> to,
                                std::size_t stride, int root) {
  { ranks.rank() } -> std::convertible_to<int>;
  { ranks.size() } -> std::convertible_to<int>;
  ranks.all_gather(from, to);
  ranks.all_to_all(from, stride, to);
  ranks.broadcast(to, root);
};

/// Borrows any communicator, so that code which uses one is not a template over it.
class communicator_ref {
  using input = std::span<const std::byte>;
  using output = std::span<std::byte>;

 public:
  /// `ranks` must outlive this reference and its copies.
  template <class C>
    requires(!std::same_as<std::remove_cv_t<C>, communicator_ref> && communicator<C>)
  communicator_ref(C& ranks)  // NOLINT(google-explicit-constructor): a reference binds implicitly
      : target_(&ranks), calls_(&calls_of<C>), rank_(ranks.rank()), size_(ranks.size()) {
    if constexpr (requires { ranks.ranks_in_process(); }) {
      ranks_in_process_ = ranks.ranks_in_process();
    }
    if constexpr (std::derived_from<C, detail::transport>) {
      gpu_transport_ = &ranks;
    }
    if constexpr (requires { own_transport_of(ranks); }) {
      host_transport_ = &own_transport_of(ranks);
    }
    if constexpr (requires { meeting_place_of(ranks); }) {
      meeting_place_ = &meeting_place_of(ranks);
    }

    if constexpr (requires { serial_worker_of(ranks); }) {
      worker_ = &serial_worker_of(ranks);
    }
  }

  /// These are read once, at construction. `ranks_in_process` is 1 if the communicator lacks it.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int ranks_in_process() const { return ranks_in_process_; }

  /// These call the communicator's own collectives, which the concept `communicator` describes.
  void all_gather(input mine, output all) const { calls_->all_gather(target_, mine, all); }
  void all_to_all(input from, std::size_t stride, output to) const {
    calls_->all_to_all(target_, from, stride, to);
  }
  void broadcast(output bytes, int root) const { calls_->broadcast(target_, bytes, root); }

  // The friends below are for the library's own use.

  /// The communicator's own transport, or null. NCCL has one for GPU memory. Threads and MPI have
  /// one for host memory, and they alone can map each other's memory if they are on one host.
  friend detail::transport* gpu_transport_of(communicator_ref ranks) {
    return ranks.gpu_transport_;
  }
  friend detail::transport* host_transport_of(communicator_ref ranks) {
    return ranks.host_transport_;
  }
  /// Where the ranks meet if they are threads, or null. Such ranks can share GPU memory directly.
  friend detail::rendezvous* threads_of(communicator_ref ranks) { return ranks.meeting_place_; }
  /// The second thread on which transfers overlap with the caller's work, or null if there is none.
  friend detail::serial_worker* worker_of(communicator_ref ranks) { return ranks.worker_; }
  /// Calls the communicator's `abort` if it has one, and otherwise does nothing.
  friend void abort_if_possible(communicator_ref ranks, std::string_view reason) {
    ranks.calls_->abort(ranks.target_, reason);
  }

 private:
  struct call_table {
    void (*all_gather)(void*, input, output);
    void (*all_to_all)(void*, input, std::size_t, output);
    void (*broadcast)(void*, output, int);
    void (*abort)(void*, std::string_view);
  };

  /// NCCL is left out, because its abort would also free the caller's `ncclComm_t`.
  template <class C>
  static void abort_as(void* target, std::string_view reason) {
    if constexpr (!std::derived_from<C, detail::transport> &&
                  requires(C& ranks) { ranks.abort(reason); }) {
      static_cast<C*>(target)->abort(reason);
    }
  }

  // NOLINTBEGIN(readability-static-accessed-through-instance): only some communicators' are static
  template <class C>
  static constexpr call_table calls_of{
      [](void* c, input mine, output all) { static_cast<C*>(c)->all_gather(mine, all); },
      [](void* c, input from, std::size_t stride, output to) {
        static_cast<C*>(c)->all_to_all(from, stride, to);
      },
      [](void* c, output bytes, int root) { static_cast<C*>(c)->broadcast(bytes, root); },
      abort_as<C>};
  // NOLINTEND(readability-static-accessed-through-instance)

  void* target_;
  const call_table* calls_;
  int rank_;
  int size_;
  int ranks_in_process_ = 1;
  detail::transport* gpu_transport_ = nullptr;
  detail::transport* host_transport_ = nullptr;
  detail::rendezvous* meeting_place_ = nullptr;
  detail::serial_worker* worker_ = nullptr;
};

namespace detail {

/// Collective. As `gather_values`, but it reuses `all`, so that only the first call allocates.
template <class T>
void gather_into(communicator_ref ranks, const T& mine, std::vector<T>& all) {
  all.resize(static_cast<std::size_t>(ranks.size()));
  ranks.all_gather(std::as_bytes(std::span{&mine, 1}), std::as_writable_bytes(std::span{all}));
}

/// Collective. Gives rank 0 the bytes of `sender`. The other ranks' are left unspecified.
inline void send_to_first(communicator_ref ranks, std::span<std::byte> bytes, std::size_t sender) {
  transport* own =
      gpu_transport_of(ranks) != nullptr ? gpu_transport_of(ranks) : host_transport_of(ranks);
  if (sender != 0 && (own == nullptr || !own->send_to_first(bytes, sender))) {
    ranks.broadcast(bytes, static_cast<int>(sender));
  }
}

}  // namespace detail

/// Collective. Returns every rank's value in rank order, for example to average a loss.
template <class T>
  requires(std::is_trivially_copyable_v<T> && !std::same_as<T, bool>)
[[nodiscard]] std::vector<T> gather_values(communicator_ref ranks, const T& mine) {
  std::vector<T> all;
  detail::gather_into(ranks, mine, all);
  return all;
}

}  // namespace shardstep
