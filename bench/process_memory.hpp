#pragma once

#include <shardstep/system/memory_limits.hpp>

namespace bench {

/// A size in /proc/self/status, such as "VmRSS:" or its peak "VmHWM:".
inline double status_mib(const char* key) {
  namespace detail = shardstep::detail;
  const auto kib = detail::number_after(detail::read_text("/proc/self/status"), key);
  return static_cast<double>(kib.value_or(0)) / 1024;
}

/// This process's peak resident memory, with pages that it shares divided among those that map
/// them. So the figures of a host's processes add up.
inline double own_peak_mib() {
  namespace detail = shardstep::detail;
  const auto own_kib = detail::number_after(detail::read_text("/proc/self/smaps_rollup"), "Pss:");
  return status_mib("VmHWM:") - status_mib("VmRSS:") +
         static_cast<double>(own_kib.value_or(0)) / 1024;
}

}  // namespace bench
