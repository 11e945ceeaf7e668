#pragma once

// Ownership of a POSIX file descriptor.

#include <unistd.h>

namespace shardstep::detail {

/// Closes its descriptor when it is destroyed. A negative one, from a failed open, is left alone.
class owned_descriptor {
 public:
  explicit owned_descriptor(int number) : number_(number) {}
  owned_descriptor(const owned_descriptor&) = delete;
  owned_descriptor& operator=(const owned_descriptor&) = delete;
  ~owned_descriptor() {
    if (number_ >= 0) {
      close(number_);
    }
  }

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

}  // namespace shardstep::detail
