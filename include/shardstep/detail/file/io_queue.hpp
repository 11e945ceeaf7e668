#pragma once

// The queue behind all reading ahead and writing behind.

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/detail/file/open_file.hpp>
#include <shardstep/detail/file/uring.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep::detail {

/// Who carries out a queue's transfers.
enum class io_method : std::uint8_t {
  uring,   ///< The kernel, through io_uring. Where that is not available, a second thread.
  thread,  ///< A second thread.
  caller   ///< The caller, when it waits. This suits a file too small to repay a thread.
};

/// Runs file transfers while the caller works. Each transfer has a tag, a number below `tags` that
/// is free again once it has been waited for. Destruction waits for those in flight, so their files
/// and memory must outlive the queue.
// NOLINTBEGIN(readability-static-accessed-through-instance): they are static only without liburing
class io_queue {
 public:
  io_queue(std::size_t tags, io_method method) : entries_(tags) {
    if (method == io_method::uring) {
      uring_ = std::make_unique<uring>(tags);
    }
    if (method != io_method::caller && !uses_uring()) {
      try {
        thread_.start();
        threaded_ = true;
      } catch (const resource_error&) {
        threaded_ = false;  // Under a limit on threads the caller does the work, only more slowly.
      }
    }
  }

  void start(std::size_t tag, const open_file& file, const io_request& request) {
    entry& next = entries_[tag] = {&file, request};
    if (uses_uring()) {
      uring_->submit(tag, file, request);
    } else if (threaded_) {
      thread_.post([&next] {
        try {
          std::exchange(next.file, nullptr)->transfer(next.request);
        } catch (const io_error&) {  // If it escaped, the worker would refuse all later tasks.
          next.failure = std::current_exception();
        }
      });
      next.posted = thread_.posted();
    }
  }

  /// Throws `io_error` if the transfer failed. Returns at once if the tag is free.
  void wait(std::size_t tag) {
    thread_.wait_for(entries_[tag].posted);
    entry awaited = std::exchange(entries_[tag], {});
    if (awaited.failure) {
      std::rethrow_exception(awaited.failure);
    }
    if (awaited.file != nullptr) {
      if (uring_) {
        awaited.request.advance(uring_->bytes_moved(tag));
      }
      awaited.file->transfer(awaited.request);  // Whatever is left of it.
    }
  }

  /// Describes the method to the user.
  [[nodiscard]] std::string name() const {
    return uses_uring() ? "io_uring"
                        : concat("plain reads and writes (",
                                 uring_ ? uring_->obstacle() : "io_uring is switched off", ")");
  }

 private:
  struct entry {
    /// Null if the tag is free, or once the second thread has taken the transfer.
    const open_file* file = nullptr;
    io_request request{};
    /// The transfer's position in the second thread's queue, and its error there.
    std::uint64_t posted = 0;
    std::exception_ptr failure{};
  };

  [[nodiscard]] bool uses_uring() const { return uring_ && uring_->obstacle().empty(); }

  std::vector<entry> entries_;
  std::unique_ptr<uring> uring_;
  bool threaded_ = false;
  serial_worker thread_;  // It is last, so that it ends before the entries are destroyed.
};
// NOLINTEND(readability-static-accessed-through-instance)

}  // namespace shardstep::detail
