#pragma once

// The little that a step asks of the operating system. It is apart from system/os.hpp so that
// steps.hpp brings in few system headers, and compiles for Windows too.

#include <algorithm>
#include <cstddef>
#include <optional>

#if defined(__linux__)
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#include <unistd.h>
#else
#include <thread>
#endif

namespace shardstep::detail::os {

#if defined(__linux__)

inline constexpr bool has_cgroups = true;

/// The machine's CPUs that steps should run on. There is at least one.
inline long cpu_count() { return std::max(1L, sysconf(_SC_NPROCESSORS_ONLN)); }

/// The CPUs that the calling thread is bound to, if the system binds threads.
inline std::optional<int> bound_cpus() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::optional{CPU_COUNT(&allowed)}
                                                             : std::nullopt;
}

/// This is only advice: small pages give the same results.
inline void prefer_huge_pages(void* start, std::size_t bytes) {
  madvise(start, bytes, MADV_HUGEPAGE);
}

#else

inline constexpr bool has_cgroups = false;

inline long cpu_count() {
#if defined(__APPLE__)
  // A step gives its threads equal parts and waits for the slowest, so only the fastest kind of
  // core counts.
  int fastest = 0;
  std::size_t size = sizeof fastest;
  const bool is_known = sysctlbyname("hw.perflevel0.logicalcpu", &fastest, &size, nullptr, 0) == 0;
  return std::max(1L, is_known ? fastest : sysconf(_SC_NPROCESSORS_ONLN));
#else
  return std::max(1L, static_cast<long>(std::thread::hardware_concurrency()));
#endif
}

inline std::optional<int> bound_cpus() { return std::nullopt; }

inline void prefer_huge_pages(void* /*start*/, std::size_t /*bytes*/) {}

#endif

}  // namespace shardstep::detail::os
