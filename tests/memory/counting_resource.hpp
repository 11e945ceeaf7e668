#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory_resource>
#include <new>

namespace test {

/// Counts one thread's memory, which it hands out dirty, and refuses to go past a limit.
class counting_resource final : public std::pmr::memory_resource {
 public:
  explicit counting_resource(std::size_t limit = SIZE_MAX) : limit_(limit) {}

  [[nodiscard]] std::size_t in_use() const { return in_use_; }
  [[nodiscard]] std::size_t peak() const { return peak_; }
  [[nodiscard]] std::size_t requests() const { return requests_; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    ++requests_;
    if (bytes > limit_ - in_use_) {
      throw std::bad_alloc();
    }
    void* block = std::pmr::new_delete_resource()->allocate(bytes, alignment);
    in_use_ += bytes;
    peak_ = std::max(peak_, in_use_);
    return std::memset(block, 0xff, bytes);  // NaN in every format
  }

  void do_deallocate(void* block, std::size_t bytes, std::size_t alignment) override {
    in_use_ -= bytes;
    std::pmr::new_delete_resource()->deallocate(block, bytes, alignment);
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  std::size_t limit_;
  std::size_t in_use_ = 0;
  std::size_t peak_ = 0;
  std::size_t requests_ = 0;
};

}  // namespace test
