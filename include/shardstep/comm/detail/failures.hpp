#pragma once

// How every transport words a failure, and how long it lets a failed job linger.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <string>
#include <string_view>

#include <shardstep/core/text.hpp>

namespace shardstep::detail {

/// Such as "rank 1 and rank 4": those of `ranks` ranks for which `is_named(rank)` holds.
template <class IsNamed>
std::string name_ranks(std::size_t ranks, IsNamed is_named) {
  constexpr std::size_t most_named = 8;
  std::string list;
  std::size_t count = 0;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    if (is_named(rank) && ++count <= most_named) {
      list += concat(list.empty() ? "rank " : " and rank ", rank);
    }
  }
  return count > most_named ? concat(list, " and ", count - most_named, " more") : list;
}

inline std::string describe_failure(std::size_t rank, std::string_view reason) {
  constexpr std::string_view prefix = "shardstep: ";
  reason.remove_prefix(reason.starts_with(prefix) ? prefix.size() : 0);
  return concat("rank ", rank, " failed: ", reason);
}

/// Call it in a catch block.
inline std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& failure) {
    return failure.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

/// Set when a transport has given up on a transfer that it cannot recall. Nobody can tell through
/// which wrappers the buffers came, so no container of this process frees its memory after that.
inline std::atomic<bool> buffers_abandoned = false;

inline constexpr std::chrono::seconds moment_to_unwind{3};

/// How long the other ranks may take to leave before the job is ended without them. A busy rank
/// learns of a failure at its next call, but one that ran out the timeout has had its time.
inline std::chrono::duration<double> time_to_leave(std::chrono::duration<double> timeout,
                                                   bool timed_out) {
  return timed_out ? moment_to_unwind
                   : std::max<std::chrono::duration<double>>(timeout, moment_to_unwind);
}

}  // namespace shardstep::detail
