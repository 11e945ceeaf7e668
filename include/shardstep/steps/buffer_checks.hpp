#pragma once

// Checks that a step's buffers have one length and do not overlap.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/storage/moment_block.hpp>
#include <shardstep/storage/weights.hpp>

namespace shardstep::detail {

/// A caller's buffer, as error messages describe it.
struct named_buffer {
  std::string_view name;
  std::size_t size = 0;
  index_range addresses;

  template <class Span>
  static named_buffer of(std::string_view name, Span span) {
    const auto address = reinterpret_cast<std::uintptr_t>(span.data());
    return {name, span.size(), {address, address + span.size_bytes()}};
  }
};

inline void check_disjoint(const named_buffer& a, const named_buffer& b) {
  if (const auto shared = a.addresses.clipped_to(b.addresses); !shared.empty()) {
    fail(a.name, " and ", b.name, " overlap by ", shared.size(),
         " bytes; give each its own memory");
  }
}

/// Checks that the buffers have one length and share no byte.
inline void check_buffers(std::span<const named_buffer> buffers) {
  for (std::size_t i = 1; i < buffers.size(); ++i) {
    const named_buffer& buffer = buffers[i];
    if (buffer.size != buffers[0].size) {
      fail("lengths differ: ", buffers[0].size, " elements in ", buffers[0].name, " but ",
           buffer.size, " in ", buffer.name, "; pass buffers of one length");
    }
    for (const named_buffer& earlier : buffers.first(i)) {
      check_disjoint(earlier, buffer);
    }
  }
}

/// The buffers of one tensor, checked on construction.
template <weight_storage Weights, std::size_t StateCount>
class checked_buffers {
 public:
  template <class Gradient, class... States>
  checked_buffers(typename weight_access<Weights>::argument weights, Gradient gradient,
                  States... states) {
    weight_access<Weights>::for_each_buffer(
        weights, [&](std::string_view name, auto span) { add(name, span); });
    [[maybe_unused]] std::size_t state = 0;  // NOLINT(misc-const-correctness): if no states
    (add(state_name(state++), states), ...);
    add("the gradient", gradient);
    check_buffers(std::span{buffers_}.first(count_));
  }

  [[nodiscard]] std::span<const named_buffer> written() const {
    return std::span{buffers_}.first(count_ - 1);
  }
  [[nodiscard]] const named_buffer& gradient() const { return buffers_[count_ - 1]; }

 private:
  static constexpr std::string_view state_name(std::size_t state) {
    constexpr std::array<std::string_view, 3> names{"the first state", "the second state",
                                                    "the third state"};
    return state < names.size() ? names[state] : "a later state";
  }

  template <class Span>
  void add(std::string_view name, Span span) {
    buffers_[count_++] = named_buffer::of(name, span);
  }

  /// A buffer that has a length of its own is recorded with the weights' length, so that the
  /// comparison of lengths passes.
  void add(std::string_view /*name*/, named_buffer buffer) {
    buffer.size = buffers_[0].size;
    buffers_[count_++] = buffer;
  }

  template <std::size_t Extent>
  void add(std::string_view name, std::span<moment_block, Extent> blocks) {
    const named_buffer& weights = buffers_[0];
    if (blocks.size() != moment_block::count_for(weights.size)) {
      fail("lengths differ: ", weights.size, " elements in ", weights.name, " need ",
           moment_block::count_for(weights.size), " moment blocks, not ", blocks.size(),
           "; use moment_block::count_for");
    }
    add(name, named_buffer::of("the moment blocks", blocks));
  }

  std::array<named_buffer, StateCount + 3> buffers_;
  std::size_t count_ = 0;
};

}  // namespace shardstep::detail
