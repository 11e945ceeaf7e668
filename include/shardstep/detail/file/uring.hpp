#pragma once

// Transfers through Linux's io_uring, for `io_queue`.

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#if defined(SHARDSTEP_HAS_LIBURING)
// The kernel's headers define these two, which are common names in the caller's own code.
#pragma push_macro("BLOCK_SIZE")
#pragma push_macro("BLOCK_SIZE_BITS")
#include <liburing.h>
#pragma pop_macro("BLOCK_SIZE_BITS")
#pragma pop_macro("BLOCK_SIZE")
#endif

#include <shardstep/core/error.hpp>
#include <shardstep/detail/file/open_file.hpp>

namespace shardstep::detail {

#if defined(SHARDSTEP_HAS_LIBURING)

/// A ring with room for one transfer for each tag. It only ever saves the caller some work: what it
/// fails to move, for whatever reason, is left for plain reads and writes. Those either succeed, as
/// when the kernel could not start a worker under a limit on threads, or report the disk's fault.
class uring {
 public:
  explicit uring(std::size_t tags) : transfers_(tags) {
    const int result = io_uring_queue_init(static_cast<unsigned>(tags), &ring_, 0);
    is_open_ = result == 0;
    if (!is_open_) {
      give_up_on(result);
    } else if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) {
      // This feature came with Linux 5.6, as did the two operations that we use.
      obstacle_ = "io_uring was refused: the kernel is older than 5.6";
    } else {
      // A sandbox may let a ring be made, and then refuse every use of it.
      submit(0, IORING_OP_NOP, -1, {});
      static_cast<void>(bytes_moved(0));
    }
  }

  uring(const uring&) = delete;
  uring& operator=(const uring&) = delete;

  ~uring() {
    for (std::size_t tag = 0; tag < transfers_.size(); ++tag) {
      static_cast<void>(bytes_moved(tag));
    }
    if (is_open_) {
      io_uring_queue_exit(&ring_);
    }
  }

  /// Why the ring takes no transfers, or no more. Empty if it does.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }

  void submit(std::size_t tag, const open_file& file, const io_request& request) {
    submit(tag, request.direction == io_direction::read ? IORING_OP_READ : IORING_OP_WRITE,
           file.descriptor(), request);
  }

  /// Waits for the transfer, and returns how much of it was done. That may be nothing.
  [[nodiscard]] std::size_t bytes_moved(std::size_t tag) {
    transfer& awaited = transfers_[tag];
    while (awaited.running) {
      if (io_uring_cqe* completion = nullptr; io_uring_peek_cqe(&ring_, &completion) == 0) {
        transfers_[completion->user_data] = {.moved = std::max(completion->res, 0)};
        io_uring_cqe_seen(&ring_, completion);
      } else if (obstacle_.empty()) {
        give_up_on(io_uring_submit_and_wait(&ring_, 1));
      } else if (awaited.number >= submitted_ - io_uring_sq_ready(&ring_)) {
        awaited = {};  // The kernel never took it, and is not asked again.
      } else {
        // The kernel is using the buffer, and will post the completion without being asked.
        std::this_thread::sleep_for(std::chrono::microseconds{100});
      }
    }
    return static_cast<std::size_t>(std::exchange(awaited, {}).moved);
  }

 private:
  struct transfer {
    bool running = false;
    /// Its place among all that were submitted.
    std::uint64_t number = 0;
    int moved = 0;
  };

  void submit(std::size_t tag, int operation, int descriptor, const io_request& request) {
    if (obstacle_.empty()) {
      io_uring_sqe* submission = io_uring_get_sqe(&ring_);  // There is one for each tag.
      io_uring_prep_rw(operation, submission, descriptor, request.memory.data(),
                       static_cast<unsigned>(request.memory.size()), request.offset);
      submission->user_data = tag;
      transfers_[tag] = {true, submitted_++};
      io_uring_submit(&ring_);  // If the kernel does not take it now, the wait submits it again.
    }
  }

  void give_up_on(int result) {
    if (result < 0 && result != -EINTR) {
      obstacle_ = "io_uring was refused: " + describe_errno(-result);
    }
  }

  std::vector<transfer> transfers_;
  std::uint64_t submitted_ = 0;
  std::string obstacle_;
  bool is_open_ = false;
  io_uring ring_{};
};

#else

struct uring {
  explicit uring(std::size_t /*tags*/) {}
  static std::string obstacle() { return "this build has no liburing"; }
  static void submit(std::size_t /*tag*/, const open_file& /*file*/,
                     const io_request& /*request*/) {}
  static std::size_t bytes_moved(std::size_t /*tag*/) { return 0; }
};

#endif

}  // namespace shardstep::detail
