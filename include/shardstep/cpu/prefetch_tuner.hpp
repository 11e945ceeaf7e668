#pragma once

// Chooses each kernel's prefetch by timing the calls that the program makes anyway. It needs no
// table of CPUs, and follows the machine's load. It affects speed, never results.

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/function_ref.hpp>
#include <shardstep/cpu/cache.hpp>

namespace shardstep::detail {

/// The first is the choice until a trial has ended.
inline constexpr std::array<prefetch, 5> prefetch_candidates{
    {{1, 1024}, {0, 0}, {2, 2048}, {1, 4096}, {2, 8192}}};

/// A trial times stretches of real work under each candidate, and the lowest median wins. Trials
/// recur, ever more rarely, since the first calls may be slowed by page faults.
///
/// The clock picks a stretch's candidate, so all threads and processes of a host use the same one
/// at once. Otherwise a candidate could win by taking bandwidth from its neighbours.
///
/// Threads share it without a lock, which a forked child could inherit. A race costs a sample.
template <class Clock = std::chrono::steady_clock>
class prefetch_tuner {
 public:
  static constexpr std::size_t stretch = std::size_t{1} << 17U;
  static constexpr std::size_t samples_per_trial = 512;

  [[nodiscard]] prefetch best() const { return prefetch_candidates[best_]; }

  /// Calls `work(part, prefetch)` for consecutive parts of `range`, cut at multiples of a block.
  void run(index_range range, function_ref<void(index_range, prefetch)> work) {
    for (; rest_ <= 0 && range.size() >= stretch; range.begin += stretch) {
      const auto start = Clock::now();
      const auto turn = start.time_since_epoch() / std::chrono::milliseconds{1};
      const std::size_t candidate = static_cast<std::size_t>(turn) % prefetch_candidates.size();
      work({range.begin, range.begin + stretch}, prefetch_candidates[candidate]);
      record(candidate, std::chrono::nanoseconds{Clock::now() - start});
    }
    rest_ -= static_cast<std::int64_t>(range.size());
    work(range, best());
  }

 private:
  /// A sample has its candidate above these bits, and its nanoseconds in them. So sorting the
  /// samples groups them by candidate, with each group in order.
  static constexpr unsigned time_bits = 28;
  static constexpr std::uint32_t longest = (1U << time_bits) - 1;

  void record(std::size_t candidate, std::chrono::nanoseconds took) {
    const std::size_t index = taken_++;
    if (index < samples_per_trial) {
      samples_[index] = static_cast<std::uint32_t>(
          (candidate << time_bits) +
          std::min<std::size_t>(static_cast<std::size_t>(took.count()), longest));
    }
    if (index + 1 == samples_per_trial) {
      conclude();
    }
  }

  void conclude() {
    std::array<std::uint32_t, samples_per_trial> sorted{};
    std::copy(samples_.begin(), samples_.end(), sorted.begin());
    std::sort(sorted.begin(), sorted.end());
    std::uint32_t least = longest;
    for (auto* first = sorted.begin(); first != sorted.end();) {
      auto* const last = std::upper_bound(first, sorted.end(), *first | longest);
      if (const std::uint32_t median = first[(last - first) / 2] & longest; median < least) {
        least = median;
        best_ = *first >> time_bits;
      }
      first = last;
    }
    // The work until the next trial is 4, 16, 64, and from then on 256 times a trial's.
    trials_ = std::min(trials_ + 1, 4U);
    rest_ = static_cast<std::int64_t>(samples_per_trial * stretch) << (2 * trials_);
    taken_ = 0;
  }

  std::array<std::atomic<std::uint32_t>, samples_per_trial> samples_{};
  std::atomic<std::size_t> taken_ = 0;
  std::atomic<std::size_t> best_ = 0;
  std::atomic<unsigned> trials_ = 0;
  /// The elements to go until the next trial.
  std::atomic<std::int64_t> rest_ = 0;
};

/// If a program has more keys than there are tuners, the later ones share.
inline prefetch_tuner<>& tuner_with_key(std::uintptr_t key) {
  constexpr std::size_t count = 64;
  static constinit std::array<std::atomic<std::uintptr_t>, count> keys{};
  static constinit std::array<prefetch_tuner<>, count> tuners{};
  for (std::size_t i = 0; i < count; ++i) {
    std::uintptr_t found = keys[i];
    if (found == key ||
        (found == 0 && (keys[i].compare_exchange_strong(found, key) || found == key))) {
      return tuners[i];
    }
  }
  return tuners[key % count];
}

/// Calls `work(range, prefetch)` over one thread's `share` of a call on `size` elements in so many
/// `tensors`. Each kernel is tuned apart: on one thread and on several, for long tensors and for
/// short ones. A call whose data may be `in_cache` would mislead a trial, so it only takes the
/// verdict.
inline void with_tuned_prefetch(std::uintptr_t kernel, std::size_t size, std::size_t tensors,
                                bool in_cache, part share,
                                function_ref<void(index_range, prefetch)> work) {
  const bool are_short = tensors > 1 && size / tensors < long_stretch;
  prefetch_tuner<>& tuner =
      tuner_with_key((kernel << 2U) + (are_short ? 2 : 0) + (share.count > 1 ? 1 : 0));
  if (in_cache) {
    work(share.of(size), tuner.best());
  } else {
    tuner.run(share.of(size), work);
  }
}

}  // namespace shardstep::detail
