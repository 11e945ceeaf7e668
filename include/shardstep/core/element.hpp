#pragma once

// The types that buffers may hold, and the spans of them that steps accept.

#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include <shardstep/core/half.hpp>

namespace shardstep {
namespace detail {

/// A 16-bit floating-point type.
template <class T>
concept half_type = std::same_as<T, bf16> || std::same_as<T, fp16>;

}  // namespace detail

/// A type that buffers may hold.
template <class T>
concept element_type = std::same_as<T, float> || detail::half_type<T>;

/// The element type that has the same bits as `T`. Specialising it lets steps take spans of another
/// library's 16-bit type, as <shardstep/cuda.cuh> does for __half and __nv_bfloat16.
template <class T>
struct stored_as {
  using type = T;
};

namespace detail {

template <class T>
using stored_t = typename stored_as<std::remove_const_t<T>>::type;

/// A span of `stored_t<T>` over the same memory.
template <class T, std::size_t Extent>
auto as_stored(std::span<T, Extent> elements) {
  using stored = std::conditional_t<std::is_const_v<T>, const stored_t<T>, stored_t<T>>;
  static_assert(sizeof(stored) == sizeof(T), "shardstep: stored_as must name a type of one size");
  return std::span<stored>{reinterpret_cast<stored*>(elements.data()), elements.size()};
}

template <element_type T>
inline constexpr const char* element_name = "fp32";
template <>
inline constexpr const char* element_name<bf16> = "bf16";
template <>
inline constexpr const char* element_name<fp16> = "fp16";

template <class T>
inline constexpr bool is_span = false;
template <class T, std::size_t Extent>
inline constexpr bool is_span<std::span<T, Extent>> = true;

/// A std::span of float, bf16 or fp16, const or not.
template <class Span>
concept readable_span = is_span<Span> && element_type<stored_t<typename Span::value_type>>;

/// A std::span of float, bf16 or fp16 that is not const.
template <class Span>
concept writable_span = readable_span<Span> && !std::is_const_v<typename Span::element_type>;

}  // namespace detail
}  // namespace shardstep
