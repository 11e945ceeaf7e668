// The tuner, on an imaginary CPU whose clock advances by what each stretch of work costs.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <random>

#include <shardstep/cpu/prefetch_tuner.hpp>

#include "support/catch.hpp"

namespace test {
namespace {

using shardstep::detail::prefetch;
using shardstep::detail::prefetch_candidates;

struct imaginary_clock {
  static inline std::chrono::steady_clock::time_point time{};
  static auto now() { return time; }
};

struct imaginary_cpu {
  static constexpr std::size_t call_size = (std::size_t{1} << 24U) + 77;

  shardstep::detail::prefetch_tuner<imaginary_clock> tuner;
  std::minstd_rand engine{1};

  /// One candidate is 5% faster, under noise and interruptions that are far larger than that.
  /// Returns the share of the elements that ran with it.
  double run(prefetch fastest, int calls) {
    std::size_t with_fastest = 0;
    for (int call = 0; call < calls; ++call) {
      std::size_t next = 0;
      tuner.run({0, call_size}, [&](shardstep::index_range part, prefetch used) {
        REQUIRE((part.begin == next && next % shardstep::block_size == 0));
        next = part.end;
        const bool is_fastest = used.level == fastest.level && used.bytes == fastest.bytes;
        with_fastest += is_fastest ? part.size() : 0;
        const std::size_t percent = (is_fastest ? 95 : 100) + (engine() % 10);
        const std::size_t pause = engine() % 50 == 0 ? 4'000'000 : 0;
        imaginary_clock::time += std::chrono::nanoseconds{(part.size() * percent / 100) + pause};
      });
      REQUIRE(next == call_size);
    }
    return static_cast<double>(with_fastest) / static_cast<double>(call_size) / calls;
  }
};

}  // namespace

TEST_CASE("the tuner covers each call once, and soon runs nearly all of it the fastest way") {
  for (const prefetch fastest : prefetch_candidates) {
    CAPTURE(fastest.level, fastest.bytes);
    imaginary_cpu cpu;
    cpu.run(fastest, 5);
    CHECK(cpu.run(fastest, 1000) > 0.98);
  }
}

TEST_CASE("the tuner follows a machine whose load has changed") {
  imaginary_cpu cpu;
  cpu.run(prefetch_candidates[1], 1000);
  cpu.run(prefetch_candidates[3], 1100);
  CHECK(cpu.run(prefetch_candidates[3], 1000) > 0.98);
}

}  // namespace test
