#pragma once

// What keeps a forked child away from its parent's objects. The child has copies of them, but none
// of their threads, and it shares their files and their connections with the parent.

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include <pthread.h>
#include <unistd.h>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

/// The same as `getpid`, which is a system call, and so would be most of the cost of a small
/// gather.
inline pid_t own_process_id() noexcept {
  static std::atomic<pid_t> id = getpid();
  static const bool follows_forks = pthread_atfork(nullptr, nullptr, [] { id = getpid(); }) == 0;
  return follows_forks ? id.load(std::memory_order_relaxed) : getpid();
}

/// The process in which an object was made.
class home_process {
 public:
  /// Whether the caller is another process, and so a forked child.
  [[nodiscard]] bool is_away() const noexcept { return own_process_id() != id_; }

  /// Throws `usage_error` in a forked child. `what` names the object.
  void require_home(std::string_view what) const {
    if (is_away()) {
      fail("this ", what, " belongs to process ", id_, ", and cannot be used after fork; make the ",
           "call in that process, or build another ", what, " in the child");
    }
  }

  /// Ends a forked child that has left its parent's rank function, by a `failure` if there is one.
  /// It must not go on to join threads that it lacks, or to end the parent's job.
  void exit_if_away(const std::string& failure = {}) const {
    if (is_away()) {
      if (!failure.empty()) {
        print_line(failure);
      }
      static_cast<void>(std::fflush(nullptr));
      std::_Exit(failure.empty() ? EXIT_SUCCESS : EXIT_FAILURE);
    }
  }

 private:
  pid_t id_ = own_process_id();
};

/// Takes over what smart pointers own, and never destroys it.
template <class... Owners>
void never_destroy(Owners&... owners) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the leak is the purpose
  (static_cast<void>(new Owners(std::move(owners))), ...);
}

}  // namespace shardstep::detail
