#pragma once

// Ranks that are GPUs joined by NCCL. Link shardstep::nccl.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <span>

#include <nccl.h>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/nccl_session.cuh>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/cuda/memory.cuh>
#include <shardstep/cuda/stream.cuh>
#include <shardstep/memory/allocation.hpp>

namespace shardstep {

struct nccl_options {
  /// How long a rank waits for the others before it aborts the communicator and throws.
  std::chrono::duration<double> timeout = std::chrono::minutes{10};
};

/// Ranks over the caller's NCCL communicator, usually one process for each GPU. Optimizers on the
/// `cuda` device queue their tensors on it. It is also a `communicator` for host memory. The hosts
/// compare their calls, and send short messages, over TCP connections to rank 0. Longer ones go
/// through NCCL.
///
/// After a timeout or an NCCL error the borrowed communicator has been aborted, which frees it:
/// call ncclCommDestroy only if `aborted()` is false.
class nccl_communicator final : public detail::nccl_session {
 public:
  /// Collective. The communicator's GPU must be the current one. If this throws anything but a
  /// `usage_error`, the communicator has been aborted.
  explicit nccl_communicator(ncclComm_t borrowed, nccl_options options = {})
      : nccl_session(borrowed, options.timeout),
        chunk_(std::max<std::size_t>(staging_bytes / ranks(), sizeof(detail::hub_address))),
        on_host_(2 * half(), &detail::pinned_memory),
        on_device_(2 * half(), &detail::device_memory) {
    // NCCL connects on first use, blocking the host with no deadline. Every rank is here now.
    connect([&](auto mine, auto to) { gather_on_gpu(mine, to); });
  }

  ~nccl_communicator() override {
    if (home.is_away() || is_stuck()) {
      detail::never_destroy(stream_, on_host_, on_device_);
    }
  }

  /// Collective, on host memory. Slot r of `all` gets rank r's `mine`.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    const bool is_short = mine.size() <= sizeof(detail::call_packet::payload);
    const detail::hub_message reply =
        open(detail::check_all_gather(ranks(), mine, all), mine.first(is_short ? mine.size() : 0));
    if (!is_short || reply.about == detail::topic::too_large) {
      gather_on_gpu(mine, all);
      return;
    }
    const std::size_t stride = reply.bytes.size() == all.size() ? mine.size() : 0;
    unpack(reply.bytes.data(), stride, {0, mine.size()}, all);
  }

  /// Collective, on host memory. Slot r of `to` gets rank r's `from`, from `rank() * stride` on.
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    open(detail::check_all_to_all(ranks(), from, stride, to), {});
    detail::for_each_chunk({0, to.size() / ranks()}, chunk_, [&](index_range chunk) {
      const std::size_t size = chunk.size();
      for (std::size_t r = 0; r < ranks(); ++r) {
        detail::copy_bytes(from.data() + r * stride + chunk.begin,
                           outgoing().subspan(r * size, size));
      }
      exchange(ranks() * size, ranks() * size, [&](const std::byte* sent, std::byte* received) {
        return detail::queue_all_to_all(
            {detail::collective::all_to_all, everyone(), sent, received, size}, borrowed_comm(),
            stream_.get());
      });
      unpack(incoming().data(), size, chunk, to);
    });
  }

  /// Collective, on host memory. Every rank gets the root's bytes.
  void broadcast(std::span<std::byte> bytes, int root) {
    const bool is_short = bytes.size() <= detail::hub_message::largest_share;
    const detail::hub_message reply =
        open(detail::check_broadcast(ranks(), bytes, root),
             bytes.first(is_short && root == rank() ? bytes.size() : 0));
    if (is_short) {
      detail::copy_bytes(reply.bytes.data(), bytes);
      return;
    }
    move_staged(bytes, root == rank(), true,
                [&](const std::byte* sent, std::byte* received, std::size_t size) {
                  return ncclBroadcast(sent, received, size, ncclUint8, root, borrowed_comm(),
                                       stream_.get());
                });
  }

  /// For the library's own use; see `transport`.
  bool send_to_first(std::span<std::byte> bytes, std::size_t sender) override {
    const bool sends = everyone().rank == sender;
    move_staged(bytes, sends, rank() == 0,
                [&](const std::byte* sent, std::byte* received, std::size_t size) {
                  if (rank() == 0) {
                    return ncclRecv(received, size, ncclUint8, static_cast<int>(sender),
                                    borrowed_comm(), stream_.get());
                  }
                  return sends ? ncclSend(sent, size, ncclUint8, 0, borrowed_comm(), stream_.get())
                               : ncclSuccess;
                });
    return true;
  }

  /// For the library's own use. NCCL connects on first use, with gigabytes of buffers on a host of
  /// eight GPUs. It has other algorithms for larger messages, each with its own connections, so
  /// this makes a trial at every eighth of the largest size.
  void prepare(detail::team among, detail::collective kind, std::size_t bytes) override {
    require_own_gpu(detail::current_gpu());
    split_for(among, kind);
    // A peer's channels are all connected at once, whatever the size.
    constexpr std::size_t granule = 16;
    const std::size_t least = granule * among.size;
    const std::size_t most =
        kind == detail::collective::all_to_all ? least : std::clamp(bytes, least, largest_trial);
    detail::allocation<std::byte> scratch = memory_for_trial(most);
    detail::allocation<std::byte>& room = scratch.size() > 0 ? scratch : on_device_;
    std::size_t slot = std::min(most, room.size() / 2) / least * granule;
    run_and_wait(room, [&] {
      std::byte* const received = room.data() + (among.size * slot);
      detail::check_cuda(cudaMemsetAsync(room.data(), 0, among.size * slot, stream_.get()),
                         "cudaMemsetAsync");
      for (; slot > 0; slot = slot / 8 / granule * granule) {
        run({kind, among, room.data(), received, slot}, stream_.get());
      }
    });
  }

  /// For the library's own use; see `transport`.
  void prepare_to_read(std::size_t senders) override {
    exchange(0, 0, [&](const std::byte* sent, std::byte* received) {
      return ncclBroadcast(sent, received, half(), ncclUint8, 0, borrowed_comm(), stream_.get());
    });
    exchange(0, 0, [&](const std::byte* sent, std::byte* received) {
      return detail::queue_group(senders - 1, [&](std::size_t k) {
        const auto sender = static_cast<int>(k + 1);
        if (rank() == 0) {
          return ncclRecv(received + k, 1, ncclUint8, sender, borrowed_comm(), stream_.get());
        }
        return rank() == sender ? ncclSend(sent, 1, ncclUint8, 0, borrowed_comm(), stream_.get())
                                : ncclSuccess;
      });
    });
  }

 private:
  /// NCCL has long settled on its algorithm for large messages by this size.
  static constexpr std::size_t largest_trial = std::size_t{1} << 26U;
  static constexpr std::size_t staging_bytes = std::size_t{1} << 22U;

  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(size()); }
  [[nodiscard]] detail::team everyone() const {
    return {static_cast<std::size_t>(rank()), 1, ranks()};
  }
  /// The staging buffer's first half holds what is sent, and its second half what is received.
  [[nodiscard]] std::span<std::byte> outgoing() const { return {on_host_.data(), half()}; }
  [[nodiscard]] std::span<std::byte> incoming() const { return {on_host_.data() + half(), half()}; }
  [[nodiscard]] std::size_t half() const { return ranks() * chunk_; }

  /// Collective. Room to send and to receive so many bytes. There is none if the staging buffer has
  /// it, or if any rank's GPU is too full, which is then for the fit check to report.
  [[nodiscard]] detail::allocation<std::byte> memory_for_trial(std::size_t bytes) {
    detail::allocation<std::byte> made;
    if (bytes <= half()) {
      return made;
    }
    try {
      made = {2 * bytes, &detail::device_memory};
    } catch (const resource_error&) {  // NOLINT(bugprone-empty-catch): all ranks learn of it below
    }
    if (std::ranges::min(gather_values(*this, made.size())) == 0) {
      made = {};
    }
    return made;
  }

  void gather_on_gpu(std::span<const std::byte> mine, std::span<std::byte> to) {
    detail::for_each_chunk({0, mine.size()}, chunk_, [&](index_range chunk) {
      const std::size_t size = chunk.size();
      detail::copy_bytes(mine.data() + chunk.begin, outgoing().first(size));
      exchange(size, ranks() * size, [&](const std::byte* sent, std::byte* received) {
        return ncclAllGather(sent, received, size, ncclUint8, borrowed_comm(), stream_.get());
      });
      unpack(incoming().data(), size, chunk, to);
    });
  }

  /// Moves one rank's bytes to others by `queue(sent, received, size)`, a whole buffer at a time.
  template <class Queue>
  void move_staged(std::span<std::byte> bytes, bool sends, bool receives, Queue queue) {
    detail::for_each_chunk({0, bytes.size()}, half(), [&](index_range chunk) {
      const std::size_t size = chunk.size();
      detail::copy_bytes(bytes.data() + chunk.begin, outgoing().first(sends ? size : 0));
      exchange(
          sends ? size : 0, receives ? size : 0,
          [&](const std::byte* sent, std::byte* received) { return queue(sent, received, size); });
      detail::copy_bytes(incoming().data(), bytes.subspan(chunk.begin, receives ? size : 0));
    });
  }

  /// Takes `outgoing` to the GPU, runs `queue(sent, received)`, and brings back `incoming`.
  template <class Queue>
  void exchange(std::size_t sending, std::size_t receiving, Queue queue) {
    std::byte* received = on_device_.data() + half();
    run_and_wait(on_device_, [&] {
      detail::copy_async(stream_.get(), outgoing().data(), on_device_.data(), sending);
      launch(borrowed_comm(), "a message between hosts", stream_.get(),
             [&] { return queue(on_device_.data(), received); });
      detail::copy_async(stream_.get(), received, incoming().data(), receiving);
    });
  }

  /// Waits for what `work` queues. After a failure, memory that may still be `in_use` is never
  /// freed.
  template <class Work>
  void run_and_wait(detail::allocation<std::byte>& in_use, Work work) {
    try {
      require_alive();
      const detail::gpu_scope here = on_own_gpu();
      work();
      detail::poll([&] { return detail::is_done(cudaStreamQuery(stream_.get())); },
                   [&](std::chrono::duration<double> waited) { check_progress(waited); });
      // A collective that failed can still let its stream finish.
      check_progress({});
    } catch (const error& failure) {
      abort(failure.what());
      if (!detail::drains_within(stream_.get(), detail::abort_patience)) {
        in_use.abandon();
        on_host_.abandon();
        on_device_.abandon();
        detail::report_abandoned_memory();
      }
      throw;
    }
  }

  /// Fills `chunk` of each slot r of `to` from `r * stride` in `from`.
  void unpack(const std::byte* from, std::size_t stride, index_range chunk,
              std::span<std::byte> to) const {
    for (std::size_t r = 0; r < ranks(); ++r) {
      detail::copy_bytes(from + r * stride,
                         to.subspan(r * (to.size() / ranks()) + chunk.begin, chunk.size()));
    }
  }

  detail::owned_stream stream_;
  std::size_t chunk_;  ///< The most bytes that are staged for one rank at a time.
  detail::allocation<std::byte> on_host_;
  detail::allocation<std::byte> on_device_;
};

}  // namespace shardstep
