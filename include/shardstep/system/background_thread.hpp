#pragma once

// A thread whose work is not cut short by the end of the program.

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <system_error>
#include <thread>
#include <utility>

#include <pthread.h>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

/// The destructor waits for the work. So does `std::exit`, which runs no destructor of a local.
class background_thread {
 public:
  background_thread() = default;
  background_thread(const background_thread&) = delete;
  background_thread& operator=(const background_thread&) = delete;
  ~background_thread() { join(); }

  /// `work` must not throw. As many as `leavers` threads, such as ranks, may call `std::exit` at
  /// once.
  void start(std::function<void()> work, int leavers) {
    // A forked child has none of its parent's threads to wait for.
    [[maybe_unused]] static const bool is_watched =
        pthread_atfork(nullptr, nullptr, [] { running_ = 0; }) == 0;
    // A handler runs only once, so a second thread in `std::exit` needs another to hold it up.
    for (; handlers_ < leavers; ++handlers_) {
      static_cast<void>(std::atexit(await_all));
    }
    ++running_;
    try {
      thread_ = std::thread([work = std::move(work)] {
        work();
        --running_;
      });
    } catch (const std::system_error& failure) {
      --running_;
      fail<resource_error>("cannot start a thread: ", failure.what(),
                           "; raise the limit on threads or on the address space");
    }
  }

  void join() {
    if (thread_.joinable()) {
      thread_.join();
    }
  }

 private:
  static void await_all() {
    while (running_ > 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }

  static inline std::atomic<int> running_ = 0;
  static inline std::atomic<int> handlers_ = 0;
  std::thread thread_;
};

}  // namespace shardstep::detail
