#pragma once

// Transfers through Linux's io_uring, for `io_queue`.

#include <algorithm>
#include <cerrno>
#include <cstddef>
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

/// A ring with room for one transfer for each tag.
class uring {
 public:
  /// If io_uring cannot be used, throws an `io_error` whose message is only the reason.
  explicit uring(std::size_t tags) : results_(tags) {
    if (const int result = io_uring_queue_init(static_cast<unsigned>(tags), &ring_, 0);
        result < 0) {
      throw io_error("io_uring was refused: " + describe_errno(-result));
    }
    // This feature came with Linux 5.6, as did the two operations that we use.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) {
      io_uring_queue_exit(&ring_);
      throw io_error("io_uring was refused: the kernel is older than 5.6");
    }
  }
  uring(const uring&) = delete;
  uring& operator=(const uring&) = delete;
  ~uring() {
    for (std::size_t tag = 0; tag < results_.size(); ++tag) {
      result_of(tag);
    }
    io_uring_queue_exit(&ring_);
  }

  void submit(std::size_t tag, const open_file& file, const io_request& request) {
    io_uring_sqe* submission = io_uring_get_sqe(&ring_);  // There is one for each tag.
    io_uring_prep_rw(request.direction == io_direction::read ? IORING_OP_READ : IORING_OP_WRITE,
                     submission, file.descriptor(), request.memory.data(),
                     static_cast<unsigned>(request.memory.size()), request.offset);
    submission->user_data = tag;
    results_[tag] = running;
    io_uring_submit(&ring_);  // If the kernel does not take it now, `wait` submits it again.
  }

  /// Waits for the transfer, and advances `request` by what was moved, which may be only a part.
  void wait(std::size_t tag, const open_file& file, io_request& request) {
    const int result = result_of(tag);
    if (is_failure(result)) {
      file.fail_transfer(request, -result);
    }
    request.advance(static_cast<std::size_t>(std::max(result, 0)));
  }

 private:
  static constexpr int running = INT_MIN;

  static bool is_failure(int result) { return result < 0 && result != -EINTR && result != -EAGAIN; }

  /// Collects completions until the one for `tag` is among them, or the ring itself fails.
  int result_of(std::size_t tag) {
    while (results_[tag] == running) {
      if (io_uring_cqe* completion = nullptr; io_uring_peek_cqe(&ring_, &completion) == 0) {
        results_[completion->user_data] = completion->res;
        io_uring_cqe_seen(&ring_, completion);
      } else if (const int result = io_uring_submit_and_wait(&ring_, 1); is_failure(result)) {
        return result;
      }
    }
    return results_[tag];
  }

  /// For each tag: the bytes moved, an error number negated, or `running`.
  std::vector<int> results_;
  io_uring ring_{};
};

#else

struct uring {
  explicit uring(std::size_t /*tags*/) { throw io_error("this build has no liburing"); }
  void submit(std::size_t /*tag*/, const open_file& /*file*/, const io_request& /*request*/) {}
  void wait(std::size_t /*tag*/, const open_file& /*file*/, io_request& /*request*/) {}
};

#endif

}  // namespace shardstep::detail
