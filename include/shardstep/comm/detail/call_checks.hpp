#pragma once

// What every transport checks of a call, before any byte moves.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

inline void check_timeout(std::chrono::duration<double> timeout) {
  if (!(timeout.count() > 0.0)) {
    fail("the timeout is ", timeout.count(), " s; give a positive time");
  }
}

inline void check_all_gather(std::size_t ranks, std::size_t mine, std::size_t all) {
  if (all != mine * ranks) {
    fail("all_gather of ", mine, " bytes from each of ", ranks, " ranks cannot fill ", all,
         " bytes");
  }
}

inline void check_all_to_all(std::size_t ranks, std::size_t from, std::size_t stride,
                             std::size_t to) {
  if (to % ranks != 0 || from < (ranks - 1) * stride + to / ranks) {
    fail("all_to_all among ", ranks, " ranks cannot fill ", to, " bytes from ", from, " at stride ",
         stride);
  }
}

inline void check_root(int ranks, int root) {
  if (root < 0 || root >= ranks) {
    fail("cannot broadcast from rank ", root, " of ", ranks);
  }
}

/// What must be the same on every rank. `argument` is the stride or the root.
struct call_signature {
  std::string_view name;
  std::size_t bytes = 0;
  std::size_t argument = 0;

  friend bool operator==(const call_signature&, const call_signature&) = default;

  [[nodiscard]] std::string text() const {
    return concat(name, "(", bytes, " bytes", argument == 0 ? "" : concat(", ", argument), ")");
  }
};

/// What opens a call between processes. Mismatched calls meet in a message of one kind, and can be
/// named. A small gather needs nothing more.
struct call_packet {
  std::array<char, 16> name;
  std::size_t bytes;
  std::size_t argument;
  std::array<std::byte, 224> payload;

  static call_packet of(const call_signature& call, std::span<const std::byte> small_input) {
    call_packet packet{{}, call.bytes, call.argument, {}};
    call.name.copy(packet.name.data(), packet.name.size() - 1);
    std::copy(small_input.begin(), small_input.end(), packet.payload.begin());
    return packet;
  }

  [[nodiscard]] call_signature signature() const { return {name.data(), bytes, argument}; }
};

/// How the first odd rank's `signature()` differs from rank 0's; empty if none does.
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
