#pragma once

// Ranks that are GPUs joined by NCCL. Link shardstep::nccl.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>

#include <nccl.h>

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
/// `cuda` device queue their tensors on it. It is also a `communicator` for host memory, through a
/// small staging buffer.
///
/// After a timeout or an NCCL error the borrowed communicator has been aborted, which frees it:
/// call ncclCommDestroy only if `aborted()` is false.
class nccl_communicator final : public detail::nccl_session {
  using packet = detail::call_packet;

 public:
  /// Collective. The communicator's GPU must be the current one. If this throws anything but a
  /// `usage_error`, the communicator has been aborted.
  explicit nccl_communicator(ncclComm_t borrowed, nccl_options options = {})
      : nccl_session(borrowed, options.timeout),
        chunk_(std::max(sizeof(packet), staging_bytes / ranks() / sizeof(packet) * sizeof(packet))),
        on_host_(2 * ranks() * chunk_, &detail::pinned_memory),
        on_device_(2 * ranks() * chunk_, &detail::device_memory) {
    // NCCL connects on first use, blocking the host with no deadline. Every rank is here now.
    begin({"construction"}, {});
    mark_constructed();
  }

  ~nccl_communicator() override {
    if (home.is_away()) {
      detail::never_destroy(stream_, on_host_, on_device_);
    }
  }

  /// Collective, on host memory. Slot r of `all` gets rank r's `mine`.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    const std::size_t bytes = mine.size();
    const bool fits = bytes <= sizeof(packet::payload);
    begin(detail::check_all_gather(ranks(), mine, all), mine.first(fits ? bytes : 0));
    if (fits) {
      unpack(offsetof(packet, payload), sizeof(packet), {0, bytes}, all);
      return;
    }
    detail::for_each_chunk({0, bytes}, chunk_, [&](index_range chunk) {
      detail::copy_bytes(mine.data() + chunk.begin, outgoing().first(chunk.size()));
      gather_staged(chunk.size());
      unpack(0, chunk.size(), chunk, all);
    });
  }

  /// Collective, on host memory. Slot r of `to` gets rank r's `from`, from `rank() * stride` on.
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    begin(detail::check_all_to_all(ranks(), from, stride, to), {});
    detail::for_each_chunk({0, to.size() / ranks()}, chunk_, [&](index_range chunk) {
      const std::size_t size = chunk.size();
      for (std::size_t r = 0; r < ranks(); ++r) {
        detail::copy_bytes(from.data() + r * stride + chunk.begin,
                           outgoing().subspan(r * size, size));
      }
      exchange(ranks() * size, ranks() * size, [&](const std::byte* sent, std::byte* received) {
        all_to_all_on(control(), sent, size, {received, ranks() * size}, stream_.get());
      });
      unpack(0, size, chunk, to);
    });
  }

  /// Collective, on host memory. Every rank gets the root's bytes.
  void broadcast(std::span<std::byte> bytes, int root) {
    begin(detail::check_broadcast(ranks(), bytes, root), {});
    detail::for_each_chunk({0, bytes.size()}, chunk_, [&](index_range chunk) {
      const std::size_t size = chunk.size();
      const std::size_t sending = root == rank() ? size : 0;
      detail::copy_bytes(bytes.data() + chunk.begin, outgoing().first(sending));
      exchange(sending, size, [&](const std::byte* sent, std::byte* received) {
        call(control(), "ncclBroadcast", [&] {
          return ncclBroadcast(sent, received, size, ncclUint8, root, control(), stream_.get());
        });
      });
      detail::copy_bytes(incoming().data(), bytes.subspan(chunk.begin, size));
    });
  }

 private:
  static constexpr std::size_t staging_bytes = std::size_t{1} << 20U;

  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(size()); }
  /// The staging buffer's first half holds what is sent, and its second half what is received.
  [[nodiscard]] std::span<std::byte> outgoing() const { return {on_host_.data(), half()}; }
  [[nodiscard]] std::span<std::byte> incoming() const { return {on_host_.data() + half(), half()}; }
  [[nodiscard]] std::size_t half() const { return ranks() * chunk_; }

  /// Opens a call by comparing it with every other rank's, since NCCL does not notice a mismatch.
  void begin(const detail::call_signature& signature, std::span<const std::byte> payload) {
    require_alive();
    const packet mine = packet::of(signature, payload);
    std::memcpy(outgoing().data(), &mine, sizeof mine);
    gather_staged(sizeof mine);

    const std::span all{reinterpret_cast<const packet*>(incoming().data()), ranks()};
    if (const std::string mismatch = detail::describe_mismatch(all); !mismatch.empty()) {
      detail::fail<communication_error>(mismatch);
    }
  }

  void gather_staged(std::size_t size) {
    exchange(size, ranks() * size, [&](const std::byte* sent, std::byte* received) {
      all_gather_on(control(), {sent, size}, received, stream_.get());
    });
  }

  /// Takes `outgoing` to the GPU, runs `collective(sent, received)`, and brings back `incoming`.
  template <class Collective>
  void exchange(std::size_t sending, std::size_t receiving, Collective collective) {
    std::byte* received = on_device_.data() + half();
    try {
      detail::copy_async(stream_.get(), outgoing().data(), on_device_.data(), sending);
      collective(on_device_.data(), received);
      detail::copy_async(stream_.get(), received, incoming().data(), receiving);
      detail::poll([&] { return detail::is_done(cudaStreamQuery(stream_.get())); },
                   [&](std::chrono::duration<double> waited) { check_progress(waited); });
      // A collective that failed can still let its stream finish.
      check_progress({});
    } catch (const error& failure) {
      abort(failure.what());
      if (!detail::drains_within(stream_.get(), detail::abort_patience)) {
        on_host_.abandon();
        on_device_.abandon();
        detail::report_abandoned_memory();
      }
      throw;
    }
  }

  /// Fills `chunk` of each slot r of `to` from `offset + r * stride` in `incoming`.
  void unpack(std::size_t offset, std::size_t stride, index_range chunk,
              std::span<std::byte> to) const {
    for (std::size_t r = 0; r < ranks(); ++r) {
      detail::copy_bytes(incoming().data() + offset + r * stride,
                         to.subspan(r * (to.size() / ranks()) + chunk.begin, chunk.size()));
    }
  }

  detail::owned_stream stream_;
  std::size_t chunk_;  ///< The most bytes that are staged for one rank at a time.
  detail::allocation<std::byte> on_host_;
  detail::allocation<std::byte> on_device_;
};

}  // namespace shardstep
