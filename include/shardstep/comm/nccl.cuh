#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>

#include <nccl.h>

#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/comm/detail/nccl_session.cuh>
#include <shardstep/comm/single.hpp>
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

  nccl_communicator(const nccl_communicator&) = delete;
  nccl_communicator(nccl_communicator&&) = delete;
  nccl_communicator& operator=(const nccl_communicator&) = delete;
  nccl_communicator& operator=(nccl_communicator&&) = delete;
  ~nccl_communicator() override = default;

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    detail::check_all_gather(ranks(), mine.size(), all.size());
    const std::size_t bytes = mine.size();
    const bool fits = bytes <= sizeof(packet::payload);
    begin({"all_gather", bytes}, mine.first(fits ? bytes : 0));
    if (fits) {
      unpack(offsetof(packet, payload), sizeof(packet), bytes, all, 0);
      return;
    }
    for_each_chunk(bytes, [&](std::size_t first, std::size_t size) {
      detail::copy_bytes(mine.data() + first, outgoing().first(size));
      gather_staged(size);
      unpack(0, size, size, all, first);
    });
  }

  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    detail::check_all_to_all(ranks(), from.size(), stride, to.size());
    const std::size_t bytes = to.size() / ranks();
    begin({"all_to_all", bytes, stride}, {});
    for_each_chunk(bytes, [&](std::size_t first, std::size_t size) {
      for (std::size_t r = 0; r < ranks(); ++r) {
        detail::copy_bytes(from.data() + r * stride + first, outgoing().subspan(r * size, size));
      }
      exchange(ranks() * size, ranks() * size, [&](const std::byte* sent, std::byte* received) {
        all_to_all_on(control(), sent, size, {received, ranks() * size}, stream_.get());
      });
      unpack(0, size, size, to, first);
    });
  }

  void broadcast(std::span<std::byte> bytes, int root) {
    detail::check_root(size(), root);
    begin({"broadcast", bytes.size(), static_cast<std::size_t>(root)}, {});
    for_each_chunk(bytes.size(), [&](std::size_t first, std::size_t size) {
      const std::size_t sending = root == rank() ? size : 0;
      detail::copy_bytes(bytes.data() + first, outgoing().first(sending));
      exchange(sending, size, [&](const std::byte* sent, std::byte* received) {
        call(control(), "ncclBroadcast", [&] {
          return ncclBroadcast(sent, received, size, ncclUint8, root, control(), stream_.get());
        });
      });
      detail::copy_bytes(incoming().data(), bytes.subspan(first, size));
    });
  }

 private:
  static constexpr std::size_t staging_bytes = std::size_t{1} << 20U;

  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(size()); }
  [[nodiscard]] std::span<std::byte> outgoing() const { return {on_host_.data(), half()}; }
  [[nodiscard]] std::span<std::byte> incoming() const { return {on_host_.data() + half(), half()}; }
  [[nodiscard]] std::size_t half() const { return ranks() * chunk_; }

  /// NCCL does not notice mismatched calls.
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
      if (!detail::comes_to_rest(stream_.get(), detail::abort_patience)) {
        on_host_.abandon();
        on_device_.abandon();
        detail::report_abandoned_memory();
      }
      throw;
    }
  }

  /// Copies `size` bytes from each rank's place in `incoming` to `first` in its slot of `to`.
  void unpack(std::size_t offset, std::size_t stride, std::size_t size, std::span<std::byte> to,
              std::size_t first) const {
    for (std::size_t r = 0; r < ranks(); ++r) {
      detail::copy_bytes(incoming().data() + offset + r * stride,
                         to.subspan(r * (to.size() / ranks()) + first, size));
    }
  }

  template <class Visit>
  void for_each_chunk(std::size_t bytes, Visit visit) const {
    for (std::size_t first = 0; first < bytes; first += chunk_) {
      visit(first, std::min(chunk_, bytes - first));
    }
  }

  detail::owned_stream stream_;
  std::size_t chunk_;
  detail::allocation<std::byte> on_host_;
  detail::allocation<std::byte> on_device_;
};

}  // namespace shardstep
