#pragma once

// TCP connections between the hosts of a job. All of these throw `communication_error`.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/time.h>

#include <shardstep/core/error.hpp>
#include <shardstep/core/text.hpp>
#include <shardstep/system/descriptor.hpp>

namespace shardstep::detail {

struct tcp_address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

inline void check_socket(bool succeeded, std::string_view action) {
  if (!succeeded) {
    fail<communication_error>("cannot ", action, ": ", std::generic_category().message(errno));
  }
}

/// Whether an interface passes a filter as NCCL_SOCKET_IFNAME has it: prefixes between commas,
/// after a `^` to leave them out, or a `=` for whole names.
inline bool passes_filter(std::string_view name, std::string_view filter) {
  const bool leaves_out = filter.starts_with('^');
  filter.remove_prefix(leaves_out ? 1 : 0);
  const bool is_exact = filter.starts_with('=');
  filter.remove_prefix(is_exact ? 1 : 0);
  return leaves_out != std::ranges::any_of(split(filter, ','), [&](std::string_view prefix) {
           return is_exact ? name == prefix : name.starts_with(prefix);
         });
}

/// The first address of a running interface that passes `filter`, with no port.
inline tcp_address address_on(std::string_view filter) {
  ifaddrs* first = nullptr;
  check_socket(getifaddrs(&first) == 0, "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> all(first, freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && (each->ifa_flags & IFF_RUNNING) != 0 &&
        passes_filter(each->ifa_name, filter)) {
      tcp_address found;
      found.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      std::memcpy(&found.storage, each->ifa_addr, found.length);
      return found;
    }
  }
  fail<communication_error>("no network interface passes '", filter, "'; set NCCL_SOCKET_IFNAME");
}

/// One end of a connection. It sends at once, and gives up on a peer that stops in mid-message.
class tcp_stream {
 public:
  /// Takes over an open socket.
  explicit tcp_stream(int socket) : socket_(socket) {
    check_socket(socket >= 0, "open a connection");
    constexpr int yes = 1;
    constexpr timeval patience{.tv_sec = 30, .tv_usec = 0};
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  }

  explicit tcp_stream(tcp_address peer)
      : tcp_stream(socket(peer.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    while (connect(descriptor(), peer.get(), peer.length) != 0 && errno != EISCONN) {
      check_socket(errno == EINTR, "reach rank 0 on the interface that NCCL_SOCKET_IFNAME chooses");
    }
  }

  [[nodiscard]] int descriptor() const { return socket_.get(); }

  // These return whether all the bytes passed.

  [[nodiscard]] bool send_all(std::span<const std::byte> bytes) const {
    return in_full(bytes, [&](auto left) {
      return send(descriptor(), left.data(), left.size(), MSG_NOSIGNAL);
    });
  }
  [[nodiscard]] bool receive_all(std::span<std::byte> bytes) const {
    return in_full(bytes,
                   [&](auto left) { return recv(descriptor(), left.data(), left.size(), 0); });
  }

 private:
  template <class Bytes, class Move>
  static bool in_full(Bytes left, Move move) {
    while (!left.empty()) {
      const ssize_t moved = move(left);
      if (moved == 0 || (moved < 0 && errno != EINTR)) {
        return false;
      }
      left = left.subspan(static_cast<std::size_t>(std::max<ssize_t>(moved, 0)));
    }
    return true;
  }

  owned_descriptor socket_;
};

/// Listens on a port of the system's choice.
class tcp_listener {
 public:
  explicit tcp_listener(const tcp_address& where)
      : address(where),
        socket_(socket(where.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
    check_socket(descriptor() >= 0 && bind(descriptor(), address.get(), address.length) == 0 &&
                     listen(descriptor(), SOMAXCONN) == 0 &&
                     getsockname(descriptor(), address.get(), &address.length) == 0,
                 "listen for the other ranks");
  }

  [[nodiscard]] int descriptor() const { return socket_.get(); }

  /// Null if no connection is waiting after all.
  [[nodiscard]] std::unique_ptr<tcp_stream> accept_one() const {
    const int made = accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC);
    check_socket(made >= 0 || (errno != EMFILE && errno != ENFILE), "accept a rank's connection");
    return made >= 0 ? std::make_unique<tcp_stream>(made) : nullptr;
  }

  tcp_address address;

 private:
  owned_descriptor socket_;
};

}  // namespace shardstep::detail
