#pragma once

// Keeps memory from being freed while a transfer may still use it.

#include <cstddef>
#include <memory_resource>

namespace shardstep::detail {

/// A memory resource that calls `user.drain()` before it frees anything. If that returns false, a
/// transfer may still be using the memory, so it is leaked instead.
template <class User>
class draining_resource final : public std::pmr::memory_resource {
 public:
  draining_resource(User& user, std::pmr::memory_resource* upstream)
      : user_(&user), upstream_(upstream) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return upstream_->allocate(bytes, alignment);
  }
  void do_deallocate(void* memory, std::size_t bytes, std::size_t alignment) override {
    if (user_->drain()) {
      upstream_->deallocate(memory, bytes, alignment);
    }
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  User* user_;
  std::pmr::memory_resource* upstream_;
};

}  // namespace shardstep::detail
