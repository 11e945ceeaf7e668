#pragma once

// What all transports share when a job fails: the wording of errors, and how long to wait for the
// other ranks before the job is ended.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <string>
#include <string_view>

#include <shardstep/core/text.hpp>

namespace shardstep::detail {

/// Lists the ranks for which `is_named(rank)` holds, as in "rank 1 and rank 4". Empty if none.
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

/// Ends the error of a timeout.
inline std::string within(std::chrono::duration<double> timeout,
                          std::string_view preposition = " within ") {
  return concat(preposition, timeout.count(), " s; if that is only slowness, raise the timeout");
}

/// After a timeout, how long the ranks get to show that they are not the ones who have stalled.
inline std::chrono::duration<double> time_to_answer(std::chrono::duration<double> timeout) {
  return std::clamp<std::chrono::duration<double>>(timeout / 2, std::chrono::milliseconds{250},
                                                   std::chrono::seconds{2});
}

/// Follows "rank N" in the error that the others get when that rank has left in the ordinary way.
inline constexpr std::string_view has_finished =
    " has already finished; every rank must make the same calls";

/// The error that the other ranks get when `rank` fails for `reason`.
inline std::string describe_failure(std::size_t rank, std::string_view reason) {
  constexpr std::string_view prefix = "shardstep: ";
  reason.remove_prefix(reason.starts_with(prefix) ? prefix.size() : 0);
  return concat("rank ", rank, " failed: ", reason);
}

/// The message of the exception that is being handled. Call it only in a catch block.
inline std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& failure) {
    return failure.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

/// Set when a transport has given up on a transfer that it cannot cancel, and so may still write to
/// its buffers. There is no telling whose buffers those were, so from then on no container in this
/// process frees its memory. The visibility makes a program and its shared libraries use one flag.
[[gnu::visibility("default")]] inline std::atomic<bool> buffers_abandoned = false;

/// How long a rank that already knows of a failure is given to unwind its stack.
inline constexpr std::chrono::seconds moment_to_unwind{3};

/// How long the other ranks may take to leave before the job is ended without them. A busy rank
/// learns of a failure only at its next call, so it gets the whole timeout. If the failure was
/// itself a timeout, the stalled rank has had that long already.
inline std::chrono::duration<double> time_to_leave(std::chrono::duration<double> timeout,
                                                   bool timed_out) {
  return timed_out ? moment_to_unwind
                   : std::max<std::chrono::duration<double>>(timeout, moment_to_unwind);
}

}  // namespace shardstep::detail
