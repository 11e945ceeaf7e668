#pragma once

// The machine that this process runs on.

#include <array>
#include <string>

#include <unistd.h>

#include <shardstep/system/os.hpp>

namespace shardstep::detail {

inline std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// It is the same in every container on a host, and different on any other.
inline std::string host_id() {
  const std::string id = os::boot_id();
  return id.empty() ? host_name() : id;
}

/// The same only for processes that are close enough to share memory and a link to the network. As
/// for MPI, containers with names of their own count as different hosts.
inline std::string host_on_network() { return host_id() + host_name(); }

}  // namespace shardstep::detail
