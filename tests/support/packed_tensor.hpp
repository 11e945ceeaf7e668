#pragma once

// One tensor for any rule and precision, with all its arrays in one run of bytes. That makes it
// simple to copy, to send to a GPU, and to compare, gaps included.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <shardstep/steps.hpp>

#include "support/floats.hpp"

namespace test {

template <class T>
std::vector<T> random_elements(std::uint32_t seed, std::size_t size, float scale = 1.0F) {
  const std::vector<float> values = random_floats(seed, size, scale);
  return {values.begin(), values.end()};
}

template <class Precision, std::size_t StateCount>
class packed_tensor {
  using stored = shardstep::detail::precision_for_states<Precision, StateCount>;
  using access = shardstep::detail::weight_access<typename Precision::weights>;
  using lane = shardstep::detail::scalar_lane<>;

 public:
  using gradient_type = typename Precision::gradient;

  /// The weights are random, and the gradient and states zero. With a `shift`, each array starts
  /// so many elements past a 16-byte boundary.
  packed_tensor(std::uint32_t seed, std::size_t size, std::size_t shift = 0)
      : size_(size), shift_(shift), bytes_(5 * slot_bytes()) {
    set_weights(random_floats(seed, size));
  }

  void set_weights(std::span<const float> values) {
    const access weights = access::of(weights_at(bytes_.data()));
    for (std::size_t i = 0; i < size_; ++i) {
      weights.store(i, lane(values[i]), shardstep::detail::to_nearest{}, false);
    }
  }

  [[nodiscard]] std::vector<float> weights() {
    const access weights = access::of(weights_at(bytes_.data()));
    std::vector<float> values(size_);
    for (std::size_t i = 0; i < size_; ++i) {
      weights.template load<lane>(i).store(&values[i]);
    }
    return values;
  }

  [[nodiscard]] std::span<gradient_type> gradient() {
    return array<gradient_type>(bytes_.data(), 2);
  }
  void draw_gradient(std::uint32_t seed) {
    std::ranges::copy(random_elements<gradient_type>(seed, size_), gradient().begin());
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::span<std::byte> bytes() { return bytes_; }

  /// Calls `use(weights, gradient, states...)` on the arrays in `bytes()`, or in a copy of them.
  template <class Use>
  void with_buffers(Use use, std::byte* copy = nullptr) {
    using state = typename stored::state;
    std::byte* const base = copy != nullptr ? copy : bytes_.data();
    const auto with = [&](auto... states) {
      use(weights_at(base), array<gradient_type>(base, 2), states...);
    };
    if constexpr (StateCount == 0) {
      with();
    } else if constexpr (StateCount == 1 || std::same_as<state, shardstep::moment_block>) {
      with(array<state>(base, 3));
    } else {
      with(array<state>(base, 3), array<state>(base, 4));
    }
  }

  /// A function, so that Catch2 does not print the bytes.
  [[nodiscard]] bool has_bits_of(const packed_tensor& other) const {
    return bytes_ == other.bytes_;
  }

 private:
  [[nodiscard]] std::size_t slot_bytes() const { return ((size_ / 4) + 16) * 16; }

  template <class T>
  std::span<T> array(std::byte* base, std::size_t slot) const {
    const bool in_blocks = std::same_as<T, shardstep::moment_block>;
    return {reinterpret_cast<T*>(base + (slot * slot_bytes())) + (in_blocks ? 0 : shift_),
            in_blocks ? shardstep::moment_block::count_for(size_) : size_};
  }

  typename access::argument weights_at(std::byte* base) const {
    const auto working = array<typename access::working_type>(base, 0);
    if constexpr (std::same_as<typename access::extra_type, void>) {
      return working;
    } else {
      return {working, array<typename access::extra_type>(base, 1)};
    }
  }

  std::size_t size_;
  std::size_t shift_;
  std::vector<std::byte> bytes_;
};

}  // namespace test
