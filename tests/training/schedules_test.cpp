// DeepSpeed's own figures for its five schedules are checked in ../config/schedule_keys_test.cpp.

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>
#include <string>

#include <shardstep/training/deepspeed_schedules.hpp>
#include <shardstep/training/warmup_schedule.hpp>

#include "support/catch.hpp"
#include "support/float_mode.hpp"
#include "support/refusal.hpp"

namespace {

namespace ss = shardstep;
namespace ds = shardstep::deepspeed;

constexpr double unit_in_last_place = std::numeric_limits<double>::epsilon();

/// FNV-1a over the bits of every schedule's rates.
std::uint64_t hash_of_rates() {
  std::uint64_t hash = 0xcbf2'9ce4'8422'2325;
  const auto add = [&](const auto& schedule) {
    for (std::int64_t step = 1; step <= 1200; ++step) {
      hash = (hash ^ std::bit_cast<std::uint64_t>(schedule(step))) * 0x100'0000'01b3;
      hash ^= hash >> 32U;
    }
  };
  add(ss::warmup_schedule{3e-4, 77, ss::decay_shape::linear, 1111, 1e-5});
  add(ss::warmup_schedule{3e-4, 77, ss::decay_shape::cosine, 1111, 1e-5});
  add(ds::warmup_lr{1e-5, 3e-4, 999});
  add(ds::warmup_decay_lr{1111, 1e-5, 3e-4, 333});
  add(ds::warmup_cosine_lr{3e-4, 1111, 0.1, 333, 0.03});
  const ds::one_cycle cycle{1e-5, 3e-4, 0.3, 333, 555, 7, 0, 11, true, 0.8, 0.9, 1e-3};
  add(cycle);
  add([&](std::int64_t step) { return cycle.beta1(step); });
  add(ds::lr_range_test{1e-5, 77, 0.3});
  return hash;
}

}  // namespace

TEST_CASE("a warm-up climbs in equal steps, and then stays, or decays to its final rate") {
  const double root = std::numbers::sqrt2;
  using rates = std::array<double, 8>;
  const auto check = [](const ss::warmup_schedule& schedule, const rates& expected) {
    for (std::size_t i = 0; i < expected.size(); ++i) {
      CAPTURE(schedule.decay, i);
      CHECK_THAT(schedule(static_cast<std::int64_t>(i) + 1), test::WithinRel(expected[i], 1e-15));
    }
  };
  check({.peak_lr = 6}, {6, 6, 6, 6, 6, 6, 6, 6});
  check({.peak_lr = 6, .warmup_steps = 3}, {2, 4, 6, 6, 6, 6, 6, 6});
  check({6, 2, ss::decay_shape::linear, 6, 2}, {3, 6, 5, 4, 3, 2, 2, 2});
  check({6, 2, ss::decay_shape::cosine, 6, 2}, {3, 6, 4 + root, 4, 4 - root, 2, 2, 2});
  check({6, 0, ss::decay_shape::cosine, 3}, {4.5, 1.5, 0, 0, 0, 0, 0, 0});
}

TEST_CASE("a long cosine decay meets both of its ends exactly, and never rises") {
  const ss::warmup_schedule schedule{
      .peak_lr = 3e-4,
      .warmup_steps = 2000,
      .decay = ss::decay_shape::cosine,
      .total_steps = 100'000,
      .final_lr = 3e-5,
  };
  CHECK(schedule(2000) == 3e-4);
  CHECK(schedule(100'000) == 3e-5);
  int rises = 0;
  for (std::int64_t step = 2000; step <= 100'000; ++step) {
    rises += schedule(step + 1) > schedule(step) ? 1 : 0;
  }
  CHECK(rises == 0);
}

TEST_CASE("the logarithm and the cosine are within a few units in the last place") {
  const auto error = [](double ours, long double exact) {
    return static_cast<double>(std::abs(ours - exact) / exact) / unit_in_last_place;
  };
  double worst_log = 0;
  double worst_cosine = 0;
  for (int i = 1; i < 20'000; ++i) {
    for (const double x : {i + 1.0, std::floor(std::pow(2.0, 1 + i * 51.0 / 20'000))}) {
      worst_log = std::fmax(worst_log, error(ss::detail::portable_log(x), std::log(x * 1.0L)));
    }
    const double x = i / 20'000.0;
    const long double sine = std::sin(std::numbers::pi_v<long double> / 2 * (1.0L - x));
    worst_cosine = std::fmax(worst_cosine, error(ss::detail::half_cosine(x), sine * sine));
  }
  CHECK(worst_log < 2);
  CHECK(worst_cosine < 3);
  CHECK(ss::detail::portable_log(1) == 0);
  CHECK(ss::detail::half_cosine(0) == 1);
  CHECK(ss::detail::half_cosine(1) == 0);
}

TEST_CASE("rates have the same bits on every machine, and in every floating-point mode") {
  constexpr std::uint64_t everywhere = 0xc469'c3e4'902e'e49d;
  CHECK(hash_of_rates() == everywhere);
  for (const test::float_mode mode : test::unusual_float_modes) {
    CAPTURE(mode.name);
    std::uint64_t hash = 0;
    CHECK(test::keeps_mode(mode, [&] { hash = hash_of_rates(); }));
    CHECK(hash == everywhere);
  }
}

TEST_CASE("a schedule refuses bad settings and steps") {
  const auto refuses = [](const auto& schedule, const std::string& why, std::int64_t step = 1) {
    CHECK_THAT(test::refusal([&] { static_cast<void>(schedule(step)); }), test::contains(why));
  };
  const double nan = std::numeric_limits<double>::quiet_NaN();
  refuses(ss::warmup_schedule{}, "no step 0; steps count from 1", 0);
  refuses(ds::warmup_lr{}, "no step 9223372036854775807", std::numeric_limits<std::int64_t>::max());
  refuses(ss::warmup_schedule{.peak_lr = nan}, "peak_lr = nan");
  refuses(ss::warmup_schedule{.warmup_steps = -1}, "warmup_steps = -1");
  refuses(ss::warmup_schedule{1, 5, ss::decay_shape::linear, 5},
          "total_steps = 5; it must be from 6");
  refuses(ss::warmup_schedule{.total_steps = 9}, "does not decay");
  refuses(ds::warmup_lr{.warmup_max_lr = -1}, "WarmupLR has warmup_max_lr = -1");
  refuses(ds::warmup_decay_lr{}, "WarmupDecayLR has total_num_steps = 0");
  refuses(ds::warmup_cosine_lr{}, "WarmupCosineLR has total_num_steps = 0");
  refuses(ds::one_cycle{.cycle_first_step_size = 0}, "cycle_first_step_size = 0");
  refuses(ds::one_cycle{.cycle_max_mom = 1}, "each must be below 1");
  refuses(ds::lr_range_test{.lr_range_test_step_size = 0}, "lr_range_test_step_size = 0");
}
