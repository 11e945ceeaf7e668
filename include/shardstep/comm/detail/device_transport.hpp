#pragma once

// The interface to collectives on GPU memory. It needs no CUDA header.

#include <chrono>
#include <cstddef>
#include <span>

namespace shardstep::detail {

/// Collectives on GPU memory. They mean what a `communicator`'s do, but are only queued on
/// `stream`, a cudaStream_t: the buffers are in use until that stream has passed them.
class device_transport {
 public:
  virtual ~device_transport() = default;

  virtual void queue_all_gather(std::span<const std::byte> mine, std::span<std::byte> all,
                                void* stream) = 0;
  virtual void queue_all_to_all(std::span<const std::byte> from, std::size_t stride,
                                std::span<std::byte> to, void* stream) = 0;

  /// Called repeatedly while the host waits for a stream. Throws if a rank has failed, or if
  /// `waited` is past the timeout.
  virtual void check_progress(std::chrono::duration<double> waited) = 0;
};

}  // namespace shardstep::detail
