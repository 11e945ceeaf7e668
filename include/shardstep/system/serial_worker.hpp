#pragma once

// The second thread on which transfers and file I/O overlap with the caller's work.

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
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

/// Runs posted tasks in order, one at a time, on a thread of its own. A thread that waits for a
/// task may run it instead, so a task must not depend on which thread runs it.
///
/// A communicator that has a worker calls `wait` at the start of each collective. Collectives then
/// happen in the order of the program, whether they were posted or called directly, and so in the
/// same order on every rank.
///
/// Once a task throws, no other task runs, and `post`, `wait` and `wait_for` rethrow its exception.
class serial_worker : public std::enable_shared_from_this<serial_worker> {
 public:
  /// If `obstacle` is not empty, `start` throws it: it says why no second thread is allowed.
  explicit serial_worker(std::string obstacle = {}) : obstacle_(std::move(obstacle)) {}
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

  /// Queues a copy of `work`, after `start`. Waits only if the queue is full.
  template <class Work>
  void post(const Work& work) {
    static_assert(sizeof(Work) <= largest_closure && alignof(Work) <= alignof(task) &&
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

  /// Leaves the tasks that are posted next to a caller who waits for them. The worker's own thread
  /// takes them only if none has within `grace`.
  void hold_back(std::chrono::milliseconds grace) {
    const std::scoped_lock lock(mutex_);
    held_until_ = std::chrono::steady_clock::now() + grace;
  }

  /// From within a task: whether the worker's own thread is running it.
  [[nodiscard]] bool is_this_thread() const {
    return std::this_thread::get_id() == thread_.get_id();
  }

  /// The number of tasks posted so far. Pass it to `wait_for` later to wait for just those.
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

  /// Returns once every task posted so far has run.
  void wait() { wait_for(posted()); }

  /// As `wait`, but it does not rethrow a task's exception, so destructors can call it.
  void drain() noexcept {
    std::unique_lock lock(mutex_);
    reach(lock, posted_);
  }

  /// Waits until all tasks have run. Gives up and returns false if one takes over `patience`.
  [[nodiscard]] bool drains_within(std::chrono::seconds patience) noexcept {
    std::unique_lock lock(mutex_);
    while (done_ < posted_) {
      if (!wait_awake(progressed_, lock, patience, [&, seen = done_] { return done_ != seen; })) {
        return false;
      }
    }
    return true;
  }

 private:
  /// The most tasks that can be queued.
  static constexpr std::size_t capacity = 128;
  /// The most bytes that a task may capture. Tasks are stored in place, so `post` never allocates.
  static constexpr std::size_t largest_closure = 304;

  struct task {
    alignas(std::max_align_t) std::array<std::byte, largest_closure> closure;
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
      if (const auto until = held_until_; std::chrono::steady_clock::now() < until) {
        runnable_.wait_until(lock, until);
      } else {
        run_next(lock);
      }
    }
  }

  /// Returns once `count` tasks have run. While the worker's thread is idle the caller runs them
  /// itself, which is quicker than waiting for that thread to wake.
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
    held_until_ = {};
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
  std::thread::id runner_;  ///< The thread that is running a task, if any is.
  std::chrono::steady_clock::time_point held_until_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardstep::detail
