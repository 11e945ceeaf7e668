#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <system_error>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

/// A second thread, which runs posted tasks in order, one at a time.
///
/// A communicator that has one makes its own calls `wait` first. So every collective, whoever makes
/// it, takes its turn in the order of the program, and ranks that have gone different ways still
/// meet.
///
/// The first task that throws is the last that runs. Every later call here rethrows its exception.
class serial_worker : public std::enable_shared_from_this<serial_worker> {
 public:
  /// `obstacle`, if any, says why no second thread may use this communicator, and what to do.
  explicit serial_worker(std::string obstacle = {}) : obstacle_(std::move(obstacle)) {}

  serial_worker(const serial_worker&) = delete;
  serial_worker(serial_worker&&) = delete;
  serial_worker& operator=(const serial_worker&) = delete;
  serial_worker& operator=(serial_worker&&) = delete;
  ~serial_worker() { stop(); }

  /// Starts the thread unless it runs already. Nothing is allocated after this.
  void start() {
    if (!obstacle_.empty()) {
      fail(obstacle_);
    }
    if (!thread_.joinable()) {
      ring_.resize(capacity);
      try {
        thread_ = std::thread([this] { serve(); });
      } catch (const std::system_error& failure) {
        fail<resource_error>("cannot start a second thread: ", failure.what(),
                             "; raise the limit on threads or on the address space");
      }
    }
  }

  /// Finishes what was posted, and ends the thread.
  void stop() noexcept {
    drain();
    if (thread_.joinable()) {
      {
        const std::scoped_lock lock(mutex_);
        stopping_ = true;
      }
      runnable_.notify_one();
      thread_.join();
      ring_ = std::vector<task>();
    }
  }

  /// Queues a copy of `work`. Waits only if the queue is full.
  template <class Work>
  void post(const Work& work) {
    static_assert(sizeof(Work) <= sizeof(task::closure) && alignof(Work) <= alignof(task) &&
                  std::is_trivially_destructible_v<Work>);
    std::unique_lock lock(mutex_);
    reach(lock, posted_ < capacity ? 0 : posted_ - capacity + 1);
    rethrow_failure();
    task& next = ring_[posted_++ % capacity];
    ::new (next.closure.data()) Work(work);
    next.run = [](const std::byte* closure) {
      (*std::launder(reinterpret_cast<const Work*>(closure)))();
    };
    lock.unlock();
    runnable_.notify_one();
  }

  /// The number of tasks so far, for `wait_for`.
  [[nodiscard]] std::uint64_t posted() const {
    const std::scoped_lock lock(mutex_);
    return posted_;
  }

  /// Returns once the first `count` tasks have run. From within a task, it returns at once.
  void wait_for(std::uint64_t count) {
    std::unique_lock lock(mutex_);
    reach(lock, count);
    rethrow_failure();
  }
  void wait() { wait_for(posted()); }

  /// As `wait`, for destructors.
  void drain() noexcept {
    std::unique_lock lock(mutex_);
    reach(lock, posted_);
  }

  /// Waits until all tasks have run, and returns true; or until one has taken `patience`.
  [[nodiscard]] bool drains_within(std::chrono::seconds patience) noexcept {
    std::unique_lock lock(mutex_);
    while (done_ < posted_) {
      if (!progressed_.wait_for(lock, patience, [&, seen = done_] { return done_ != seen; })) {
        return false;
      }
    }
    return true;
  }

 private:
  static constexpr std::size_t capacity = 128;

  struct task {
    alignas(std::max_align_t) std::array<std::byte, 304> closure;
    void (*run)(const std::byte*);
  };

  [[nodiscard]] bool is_running() const { return runner_ != std::thread::id{}; }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      runnable_.wait(lock, [&] { return stopping_ || (done_ < posted_ && !is_running()); });
      if (stopping_) {
        return;
      }
      run_next(lock);
    }
  }

  /// A thread that needs a result runs the tasks itself rather than wait for the other to wake.
  void reach(std::unique_lock<std::mutex>& lock, std::uint64_t count) {
    if (done_ >= count || runner_ == std::this_thread::get_id()) {
      return;
    }
    while (done_ < count) {
      if (is_running()) {
        progressed_.wait(lock);
      } else {
        run_next(lock);
      }
    }
    if (done_ < posted_) {
      runnable_.notify_one();
    }
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    const task& next = ring_[done_ % capacity];
    runner_ = std::this_thread::get_id();
    lock.unlock();
    std::exception_ptr failure;
    try {
      next.run(next.closure.data());
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    runner_ = {};
    done_ = failure ? posted_ : done_ + 1;
    failure_ = std::move(failure);
    progressed_.notify_all();
  }

  void rethrow_failure() const {
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  }

  std::string obstacle_;
  mutable std::mutex mutex_;
  std::condition_variable runnable_;
  std::condition_variable progressed_;
  std::vector<task> ring_;
  std::uint64_t posted_ = 0;
  std::uint64_t done_ = 0;
  std::thread::id runner_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardstep::detail
