#pragma once

// The floating-point types of a safetensors file, and their conversion from and to fp32.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include <shardstep/core/float_environment.hpp>
#include <shardstep/core/half.hpp>

namespace shardstep::detail {

static_assert(std::endian::native == std::endian::little, "shardstep: files are little-endian");

struct stored_type {
  /// As safetensors spells it, and as `element_name` does.
  std::string_view dtype;
  std::string_view name;
  std::size_t bytes;
  /// These round to nearest. The bytes need not be aligned.
  void (*encode)(std::span<const float> values, std::byte* to);
  void (*decode)(const std::byte* from, std::span<float> values);

  template <class T>
  static constexpr stored_type of(std::string_view dtype, std::string_view name) {
    return {dtype, name, sizeof(T),
            [](std::span<const float> values, std::byte* to) {
              const default_float_environment mode;
              for (std::size_t i = 0; i < values.size(); ++i) {
                const auto stored = static_cast<T>(values[i]);
                std::memcpy(to + i * sizeof(T), &stored, sizeof(T));
              }
            },
            [](const std::byte* from, std::span<float> values) {
              const default_float_environment mode;
              for (std::size_t i = 0; i < values.size(); ++i) {
                T stored{};
                std::memcpy(static_cast<void*>(&stored), from + i * sizeof(T), sizeof(T));
                values[i] = static_cast<float>(stored);
              }
            }};
  }

  [[nodiscard]] bool is_fp32() const { return dtype == "F32"; }
};

inline constexpr std::array stored_types{
    stored_type::of<float>("F32", "fp32"), stored_type::of<bf16>("BF16", "bf16"),
    stored_type::of<fp16>("F16", "fp16"), stored_type::of<double>("F64", "fp64")};

/// The upper three bytes of a float, which are all of an 8-bit `split_weights`. Only checkpoints
/// have it, as rows of three bytes. Encoding cuts off a byte that is zero.
inline constexpr stored_type stored_fp24{
    "U8", "fp24", 3,
    [](std::span<const float> values, std::byte* to) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        std::memcpy(to + 3 * i, reinterpret_cast<const std::byte*>(&values[i]) + 1, 3);
      }
    },
    [](const std::byte* from, std::span<float> values) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        values[i] = 0.0F;
        std::memcpy(reinterpret_cast<std::byte*>(&values[i]) + 1, from + 3 * i, 3);
      }
    }};

/// By either spelling; null for any other type.
inline const stored_type* find_stored_type(std::string_view stored_type::* spelling,
                                           std::string_view text) {
  const auto* found = std::find_if(stored_types.begin(), stored_types.end(),
                                   [&](const stored_type& type) { return type.*spelling == text; });
  return found == stored_types.end() ? nullptr : found;
}

/// Holds some values, as fp32 and as a file has them. fp32 is not copied.
class value_buffer {
 public:
  [[nodiscard]] std::span<float> values(std::size_t count) {
    values_.resize(std::max(values_.size(), count));
    return std::span{values_}.first(count);
  }

  [[nodiscard]] std::span<std::byte> bytes(std::size_t count, const stored_type& type) {
    if (type.is_fp32()) {
      return as_writable_bytes(values(count));
    }
    bytes_.resize(std::max(bytes_.size(), count * type.bytes));
    return std::span{bytes_}.first(count * type.bytes);
  }

  /// Makes the `bytes` from the `values`, and the reverse.
  std::span<const std::byte> encode(std::size_t count, const stored_type& type) {
    if (!type.is_fp32()) {
      type.encode(values(count), bytes(count, type).data());
    }
    return bytes(count, type);
  }
  std::span<const float> decode(std::size_t count, const stored_type& type) {
    if (!type.is_fp32()) {
      type.decode(bytes(count, type).data(), values(count));
    }
    return values(count);
  }

 private:
  std::vector<float> values_;
  std::vector<std::byte> bytes_;
};

}  // namespace shardstep::detail
