#pragma once

// Uninitialised memory from a memory resource, on the host or on a GPU.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <new>
#include <span>
#include <type_traits>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

inline constexpr std::size_t buffer_alignment = 64;

/// Owns room for `size` objects on a 64-byte boundary, and never touches it: it may be on a GPU.
template <class T>
  requires std::is_trivially_copyable_v<T>
class allocation {
 public:
  allocation() = default;

  allocation(std::size_t size, std::pmr::memory_resource* memory) {
    if (size == 0) {
      return;
    }
    try {
      if (size > PTRDIFF_MAX / sizeof(T)) {
        throw std::bad_array_new_length();
      }
      objects_ = {static_cast<T*>(memory->allocate(size * sizeof(T), buffer_alignment)),
                  give_back{memory, size}};
    } catch (const std::bad_alloc&) {
      fail<resource_error>("cannot allocate ", size, " elements of ", sizeof(T),
                           " bytes; use a higher ZeRO stage, more ranks or smaller units");
    }
  }

  [[nodiscard]] T* data() const { return objects_.get(); }
  [[nodiscard]] std::size_t size() const { return objects_ ? objects_.get_deleter().size : 0; }

  [[nodiscard]] std::size_t bytes() const { return size() * sizeof(T); }
  [[nodiscard]] std::span<T> span() const { return {data(), size()}; }

  /// Leaks the memory, for when a device may still be using it.
  void abandon() { static_cast<void>(objects_.release()); }

 private:
  struct give_back {
    std::pmr::memory_resource* memory;
    std::size_t size;

    void operator()(T* objects) const {
      memory->deallocate(objects, size * sizeof(T), buffer_alignment);
    }
  };

  std::unique_ptr<T, give_back> objects_;
};

}  // namespace shardstep::detail
