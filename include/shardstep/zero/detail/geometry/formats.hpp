#pragma once

// What an engine stores, and in which formats. These are values, so that the engine need not be a
// template over a precision policy.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/tensor_spec.hpp>

namespace shardstep::detail {

/// How the elements of an array are stored. The remainders are those of `split_weights`.
enum class format : std::uint8_t { fp32, bf16, fp16, remainder16, remainder8, moment_block, none };

template <class T>
inline constexpr format format_of = [] {
  // In the order of `format`.
  constexpr std::array is{std::is_same_v<T, float>,       std::is_same_v<T, bf16>,
                          std::is_same_v<T, fp16>,        std::is_same_v<T, std::int16_t>,
                          std::is_same_v<T, std::int8_t>, std::is_same_v<T, moment_block>};
  return static_cast<format>(std::find(is.begin(), is.end(), true) - is.begin());
}();

/// The name by which messages and checkpoints know a format.
constexpr std::string_view format_name(format type) {
  constexpr std::array names{"fp32", "bf16", "fp16", "int16", "int8", "moment_block", "none"};
  return names[static_cast<std::size_t>(type)];
}

/// Calls `use(T{})` with the element type of `type`, which is one of the first three formats.
template <class Use>
auto with_element(format type, Use use) {
  if (type == format::fp32) {
    return use(float{});
  }
  return type == format::bf16 ? use(bf16{}) : use(fp16{});
}

/// A span of float, bf16 or fp16, whose type is known only at run time.
struct any_span {
  format type;
  std::span<std::byte> bytes;

  [[nodiscard]] std::size_t width() const { return type == format::fp32 ? 4 : 2; }
  [[nodiscard]] std::size_t size() const { return bytes.size() / width(); }
  [[nodiscard]] any_span subspan(std::size_t first, std::size_t count) const {
    return {type, bytes.subspan(first * width(), count * width())};
  }
};

/// The format of the states of a real precision.
constexpr format state_format(parameter_bytes bytes) {
  if (has_moment_blocks(bytes)) {
    return format::moment_block;
  }
  return bytes.state == sizeof(float) ? format::fp32 : format::bf16;
}

/// The format of each of a parameter's arrays, and their widths as the plan takes them.
struct storage_formats {
  format working;
  /// What makes the working weights precise: an fp32 master copy, remainders, or none.
  format master;
  format gradient;
  parameter_bytes bytes;

  /// The format in which the model reads a tensor.
  [[nodiscard]] format working_of(const tensor_spec& tensor) const {
    return tensor.keep_fp32 ? format::fp32 : working;
  }

  template <precision_policy Precision>
  static constexpr storage_formats of(std::size_t state_count) {
    return {format_of<typename Precision::working>,
            format_of<typename weight_access<typename Precision::weights>::extra_type>,
            format_of<typename Precision::gradient>, parameter_bytes::of<Precision>(state_count)};
  }
};

/// Which stores an engine has: a container has one, and an optimizer all three.
enum class stores : std::uint8_t { weights, gradients, states, all };

constexpr bool includes(stores held, stores wanted) {
  return held == wanted || held == stores::all;
}

}  // namespace shardstep::detail
