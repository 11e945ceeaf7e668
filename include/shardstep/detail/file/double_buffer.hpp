#pragma once

// The fixed memory through which a checkpoint's file is read or written.

#include <algorithm>
#include <cstddef>
#include <span>

#include <shardstep/detail/file/io_buffer.hpp>
#include <shardstep/detail/file/io_queue.hpp>

namespace shardstep::detail {

/// Two buffers. The caller works on the front one while the back one is read or written.
class double_buffer {
 public:
  explicit double_buffer(std::size_t file_bytes)
      : size_(std::clamp(round_up(file_bytes, io_alignment), io_alignment, largest)),
        memory_(2 * size_),
        queue_(1, file_bytes > size_ ? io_method::thread : io_method::caller) {}

  [[nodiscard]] std::size_t capacity() const { return size_; }
  [[nodiscard]] std::span<std::byte> front() const { return memory_.span().subspan(front_, size_); }
  [[nodiscard]] std::span<std::byte> back() const {
    return memory_.span().subspan(size_ - front_, size_);
  }

  /// Starts a transfer of the back buffer, after waiting for the previous one.
  void start(const open_file& file, const io_request& request) {
    queue_.wait(0);
    queue_.start(0, file, request);
  }

  /// Waits for the back buffer's transfer, throws if it failed, and exchanges the buffers.
  void swap() {
    queue_.wait(0);
    front_ = size_ - front_;
  }

 private:
  static constexpr std::size_t largest = std::size_t{4} << 20U;

  std::size_t size_;
  std::size_t front_ = 0;
  io_buffer memory_;
  io_queue queue_;
};

}  // namespace shardstep::detail
