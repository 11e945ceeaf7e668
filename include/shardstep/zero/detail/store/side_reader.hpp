#pragma once

// Reading a rank's arrays from another thread, while the passes go on.

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include <shardstep/zero/detail/store/shard_array.hpp>

namespace shardstep::detail {

/// It uses no stream, worker or buffer of the engine's. So the arrays must be at rest before it
/// starts, and must not change while it reads.
class side_reader {
 public:
  explicit side_reader(const transfer_queue& queue) : from_gpu_(queue.make_side_copy()) {}

  /// The bytes of a piece that this rank holds, of at most `values_per_copy` elements, until the
  /// next call. Those in host memory are not copied.
  [[nodiscard]] std::span<std::byte> view(const shard_array& array, piece source) {
    if (array.on_disk()) {
      const index_range bytes = array.width().bytes_of(array.position(source));
      const std::size_t offset = bytes.begin / io_alignment * io_alignment;
      const std::span<std::byte> blocks = room(round_up(bytes.end - offset, io_alignment));
      array.file()->file().transfer({io_direction::read, offset, blocks});
      return blocks.subspan(bytes.begin - offset, bytes.size());
    }
    const std::span<std::byte> held = array.bytes_at(source);
    if (!from_gpu_ || array.offloaded()) {
      return held;
    }
    from_gpu_(held, room(held.size()));
    return room(held.size());
  }

 private:
  [[nodiscard]] std::span<std::byte> room(std::size_t bytes) {
    if (!buffer_) {
      buffer_.emplace((values_per_copy * sizeof(float)) + io_alignment);
    }
    return buffer_->span().first(bytes);
  }

  transfer_queue::side_copy from_gpu_;
  std::optional<io_buffer> buffer_;
};

}  // namespace shardstep::detail
