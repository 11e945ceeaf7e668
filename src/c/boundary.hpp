#pragma once

// What every function of the C API does at its edge: check pointers, and turn exceptions to codes.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include <shardstep/shardstep.h>

#include <shardstep/core/error.hpp>
#include <shardstep/core/function_ref.hpp>
#include <shardstep/core/tensor_shape.hpp>

namespace shardstep::detail::c {

/// Runs `call`. If that throws, this keeps the message for the calling thread.
shardstep_status guarded(function_ref<void()> call) noexcept;

template <class T>
T* non_null(std::string_view name, T* pointer) {
  if (pointer == nullptr) {
    fail(name, " is NULL; check that it was created or allocated");
  }
  return pointer;
}

/// `data` is a pointer to `T` or to void.
template <class T, class Data>
std::span<T> array_of(std::string_view name, Data* data, std::size_t size) {
  if (size > most_elements) {
    fail("the length of ", name, " is ", size, "; check that it was not negative");
  }
  if (reinterpret_cast<std::uintptr_t>(data) % alignof(T) != 0) {
    fail(name, " is not aligned to ", alignof(T), " bytes; give the address of an element");
  }
  return {static_cast<T*>(size == 0 ? data : non_null(name, data)), size};
}

/// One of the `count` constants that the header has for `name`.
template <class Enum = std::size_t>
Enum constant_of(std::string_view name, int value, int count) {
  if (value < 0 || value >= count) {
    fail(name, " is ", value, "; give one of its constants in shardstep.h, from 0 to ", count - 1);
  }
  return static_cast<Enum>(value);
}

/// Writes a result that the caller need not want.
template <class T>
void give(T* result, std::type_identity_t<T> value) {
  if (result != nullptr) {
    *result = value;
  }
}

}  // namespace shardstep::detail::c
