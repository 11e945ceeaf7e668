#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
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

#include <shardstep/detail/file/scratch_file.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep::detail {

struct io_request {
  const scratch_file* file = nullptr;
  io_direction direction = io_direction::read;
  std::size_t offset = 0;
  std::span<std::byte> memory;
};

/// Runs file transfers beside the caller. Each has one of a fixed number of tags, which is free
/// again once it has been waited for. Destruction waits for all.
class io_queue {
 public:
  io_queue() = default;
  io_queue(const io_queue&) = delete;
  io_queue(io_queue&&) = delete;
  io_queue& operator=(const io_queue&) = delete;
  io_queue& operator=(io_queue&&) = delete;
  virtual ~io_queue() = default;

  virtual void start(std::size_t tag, const io_request& request) = 0;
  /// Throws `io_error` if the transfer failed. Returns at once if the tag is free.
  virtual void wait(std::size_t tag) = 0;
  /// Such as "io_uring", for people.
  [[nodiscard]] virtual std::string name() const = 0;
};

/// pread and pwrite, on a thread of their own.
class plain_io_queue final : public io_queue {
 public:
  plain_io_queue(std::size_t tags, std::string why) : entries_(tags), why_(std::move(why)) {
    thread_.start();
  }

  void start(std::size_t tag, const io_request& request) override {
    thread_.post([request, failure = &entries_[tag].failure] {
      try {
        request.file->transfer(request.direction, request.offset, request.memory);
      } catch (const io_error&) {
        *failure = std::current_exception();
      }
    });
    entries_[tag].posted = thread_.posted();
  }

  void wait(std::size_t tag) override {
    thread_.wait_for(entries_[tag].posted);
    if (entries_[tag].failure) {
      std::rethrow_exception(std::exchange(entries_[tag].failure, nullptr));
    }
  }

  [[nodiscard]] std::string name() const override {
    return concat("plain reads and writes (", why_, ")");
  }

 private:
  struct entry {
    std::uint64_t posted = 0;
    std::exception_ptr failure;
  };

  std::vector<entry> entries_;
  std::string why_;
  serial_worker thread_;
};

#if defined(SHARDSTEP_HAS_LIBURING)

class uring_io_queue final : public io_queue {
 public:
  /// Throws `io_error`, with just the cause, if the kernel refuses.
  explicit uring_io_queue(std::size_t tags) : entries_(tags) {
    if (const int result = io_uring_queue_init(static_cast<unsigned>(tags), &ring_, 0);
        result < 0) {
      throw io_error(describe_errno(-result));
    }
    // It came with Linux 5.6, as did the two operations that we use.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) {
      io_uring_queue_exit(&ring_);
      throw io_error("the kernel is older than 5.6");
    }
  }

  uring_io_queue(const uring_io_queue&) = delete;
  uring_io_queue(uring_io_queue&&) = delete;
  uring_io_queue& operator=(const uring_io_queue&) = delete;
  uring_io_queue& operator=(uring_io_queue&&) = delete;
  ~uring_io_queue() override {
    for (const entry& pending : entries_) {
      while (pending.running && reap_one() == 0) {
      }
    }
    io_uring_queue_exit(&ring_);
  }

  void start(std::size_t tag, const io_request& request) override {
    // There is an entry for each tag, so there is always a free one.
    io_uring_sqe* submission = io_uring_get_sqe(&ring_);
    io_uring_prep_rw(request.direction == io_direction::read ? IORING_OP_READ : IORING_OP_WRITE,
                     submission, request.file->descriptor(), request.memory.data(),
                     static_cast<unsigned>(request.memory.size()), request.offset);
    submission->user_data = tag;
    entries_[tag] = {request, true};
    io_uring_submit(&ring_);  // What is not taken now is submitted again by `wait`.
  }

  void wait(std::size_t tag) override {
    entry& awaited = entries_[tag];
    const io_request request = std::exchange(awaited.request, {});
    while (awaited.running) {
      if (const int failure = reap_one(); failure != 0) {
        request.file->fail_to(request.direction, request.memory.size(), describe_errno(failure));
      }
    }
    if (request.file == nullptr) {
      return;
    }
    if (awaited.result < 0 && awaited.result != -EINTR && awaited.result != -EAGAIN) {
      request.file->fail_to(request.direction, request.memory.size(),
                            describe_errno(-awaited.result));
    }
    // What a short transfer left is done here, which also finds the cause if there is one.
    const auto done = static_cast<std::size_t>(awaited.result < 0 ? 0 : awaited.result);
    request.file->transfer(request.direction, request.offset + done, request.memory.subspan(done));
  }

  [[nodiscard]] std::string name() const override { return "io_uring"; }

 private:
  struct entry {
    io_request request;
    bool running = false;
    int result = 0;
  };

  /// Waits for any transfer to end. Returns an error number if the ring itself has failed.
  int reap_one() {
    io_uring_cqe* completion = nullptr;
    while (io_uring_peek_cqe(&ring_, &completion) != 0) {
      if (const int result = io_uring_submit_and_wait(&ring_, 1);
          result < 0 && result != -EINTR && result != -EAGAIN) {
        return -result;
      }
    }
    entries_[completion->user_data].running = false;
    entries_[completion->user_data].result = completion->res;
    io_uring_cqe_seen(&ring_, completion);
    return 0;
  }

  std::vector<entry> entries_;
  io_uring ring_{};
};

#endif

inline std::unique_ptr<io_queue> make_io_queue(std::size_t tags, bool try_uring) {
  std::string why = try_uring ? "this build has no liburing" : "io_uring is switched off";
#if defined(SHARDSTEP_HAS_LIBURING)
  try {
    if (try_uring) {
      return std::make_unique<uring_io_queue>(tags);
    }
  } catch (const io_error& refusal) {
    why = concat("io_uring was refused: ", refusal.what());
  }
#endif
  return std::make_unique<plain_io_queue>(tags, std::move(why));
}

}  // namespace shardstep::detail
