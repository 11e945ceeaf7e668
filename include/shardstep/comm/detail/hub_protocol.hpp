#pragma once

// What the ranks of an NCCL job and their hub say to each other. See "The hub" in
// docs/design-notes.md.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/system/tcp.hpp>

namespace shardstep::detail {

/// How to reach the hub. The key keeps out connections that are not the job's.
struct hub_address {
  tcp_address where;
  std::array<std::uint64_t, 2> key{};
};

/// The first bytes on a connection.
struct hub_greeting {
  std::array<std::uint64_t, 2> key;
  std::uint64_t rank;
};

enum class topic : std::uint8_t {
  // From a rank.
  join,     // It has begun a call, and brings its share of the data.
  alarm,    // It has waited too long.
  present,  // The answer to a roll call.
  // From the hub.
  all_joined,  // With the data of all.
  too_large,   // All have joined, but NCCL is to move the data.
  mismatch,    // All have joined, but with different calls; the bytes say how.
  waiting,     // The ranks that the bytes name have been waiting in a call at this position.
  roll_call,
  // From either. No call from this position on can succeed; the bytes say why.
  ended
};

struct hub_message {
  /// The hub moves at most this much from one rank.
  static constexpr std::size_t largest_share = std::size_t{1} << 15U;

  topic about{};
  /// How many calls and transfers have been begun before.
  std::uint64_t position = 0;
  /// Of `present`: whether the rank is waiting in a call. Of the hub's reply to a call: whether the
  /// ranks came from different positions, so that some have queued a transfer that can never end.
  bool flag = false;
  call_packet call{};
  std::vector<std::byte> bytes{};

  static hub_message with_text(topic about, std::uint64_t position, std::string_view text) {
    const auto letters = as_bytes(std::span{text});
    return {.about = about, .position = position, .bytes = {letters.begin(), letters.end()}};
  }
  [[nodiscard]] std::string text() const {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  /// A failure is not reported here, since the receiving side finds the connection broken.
  void send_on(const tcp_stream& stream) const {
    const header head{static_cast<std::uint64_t>(about),
                      position,
                      flag ? 1U : 0U,
                      call.name,
                      call.bytes,
                      call.argument,
                      bytes.size()};
    if (!stream.send_all(as_bytes(std::span{&head, 1})) || !stream.send_all(bytes)) {
      shutdown(stream.descriptor(), SHUT_WR);
    }
  }

  /// Empty if the connection is broken.
  static std::optional<hub_message> receive_on(const tcp_stream& stream) {
    header head{};
    if (!stream.receive_all(as_writable_bytes(std::span{&head, 1}))) {
      return std::nullopt;
    }
    hub_message found{static_cast<topic>(head.about),
                      head.position,
                      head.flag != 0,
                      {head.name, head.call_bytes, head.argument, head.position, {}},
                      std::vector<std::byte>(head.length)};
    return stream.receive_all(found.bytes) ? std::optional{std::move(found)} : std::nullopt;
  }

 private:
  struct header {
    std::uint64_t about;
    std::uint64_t position;
    std::uint64_t flag;
    decltype(call_packet::name) name;
    std::uint64_t call_bytes;
    std::uint64_t argument;
    std::uint64_t length;
  };
};

/// How often the hub and each rank's link look at their clocks.
inline constexpr std::chrono::milliseconds hub_tick{20};

}  // namespace shardstep::detail
