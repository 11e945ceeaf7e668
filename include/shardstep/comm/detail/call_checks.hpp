#pragma once

// The checks that every transport makes before any byte moves: that the arguments of a collective
// fit together, and that all ranks are making the same call.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

inline void check_timeout(std::chrono::duration<double> timeout) {
  if (!(timeout.count() > 0.0)) {
    fail("the timeout is ", timeout.count(), " s; give a positive time");
  }
}

/// The parts of a collective call that must be the same on every rank.
struct call_signature {
  std::string_view name;
  std::size_t bytes = 0;     ///< The size of one slot, or of all that is broadcast.
  std::size_t argument = 0;  ///< The stride of `all_to_all`, or the root of `broadcast`.

  friend bool operator==(const call_signature&, const call_signature&) = default;

  [[nodiscard]] std::string text() const {
    return concat(name, "(", bytes, " bytes", argument == 0 ? "" : concat(", ", argument), ")");
  }
};

// Each of the next three throws `usage_error` for bad arguments, and returns the call's signature.

inline call_signature check_all_gather(std::size_t ranks, std::span<const std::byte> mine,
                                       std::span<std::byte> all) {
  if (all.size() != mine.size() * ranks) {
    fail("all_gather of ", mine.size(), " bytes from each of ", ranks, " ranks cannot fill ",
         all.size(), " bytes");
  }
  return {"all_gather", mine.size()};
}

inline call_signature check_all_to_all(std::size_t ranks, std::span<const std::byte> from,
                                       std::size_t stride, std::span<std::byte> to) {
  if (to.size() % ranks != 0 || from.size() < (ranks - 1) * stride + to.size() / ranks) {
    fail("all_to_all among ", ranks, " ranks cannot fill ", to.size(), " bytes from ", from.size(),
         " at stride ", stride);
  }
  return {"all_to_all", to.size() / ranks, stride};
}

inline call_signature check_broadcast(std::size_t ranks, std::span<std::byte> bytes, int root) {
  if (root < 0 || std::cmp_greater_equal(root, ranks)) {
    fail("cannot broadcast from rank ", root, " of ", ranks);
  }
  return {"broadcast", bytes.size(), static_cast<std::size_t>(root)};
}

/// The message that processes exchange at the start of every call. It has one form for all
/// collectives, so ranks that make different calls still receive each other's and can report the
/// difference. The data of a small `all_gather` travels in `payload`, which saves a second message.
struct call_packet {
  std::array<char, 16> name;
  std::size_t bytes;
  std::size_t argument;
  /// How many calls and transfers its sender has made before this one.
  std::uint64_t position;
  std::array<std::byte, 224> payload;

  static call_packet of(const call_signature& call, std::uint64_t position,
                        std::span<const std::byte> small_input) {
    call_packet packet{{}, call.bytes, call.argument, position, {}};
    call.name.copy(packet.name.data(), packet.name.size() - 1);
    std::copy(small_input.begin(), small_input.end(), packet.payload.begin());
    return packet;
  }

  [[nodiscard]] call_signature signature() const { return {name.data(), bytes, argument}; }
};

/// Describes the first rank whose `signature()` differs from rank 0's. Empty if all agree.
template <class Calls>
std::string describe_mismatch(const Calls& calls) {
  for (std::size_t rank = 1; rank < calls.size(); ++rank) {
    if (calls[rank].signature() != calls[0].signature()) {
      return concat("rank ", rank, " called ", calls[rank].signature().text(),
                    " while rank 0 called ", calls[0].signature().text(),
                    "; every rank must make the same calls");
    }
  }
  return {};
}

}  // namespace shardstep::detail
