#include "cuda/on_stand_in.hpp"

#include <cstdint>

#include "support/catch.hpp"

namespace test {
namespace {

std::uint32_t next_seed() {
  static std::uint32_t seed = 0;
  return ++seed;
}

}  // namespace

void on_stand_in(const stand_in::settings& chosen, const std::function<void()>& body) {
  INFO("pace " << static_cast<int>(chosen.timing) << ", seed " << chosen.seed);
  stand_in::reset(chosen);
  const stand_in::counters before = stand_in::count();
  body();
  const stand_in::counters after = stand_in::count();
  CHECK(after.frees_in_flight == 0);
  CHECK(after.nccl_misuses == 0);
  CHECK(after.device_bytes == before.device_bytes);
  CHECK(after.pinned_bytes == before.pinned_bytes);
  CHECK(after.streams == before.streams);
  CHECK(after.events == before.events);
  CHECK(after.communicators == before.communicators);
  stand_in::reset();
}

int most_nccl_threads() { return stand_in::gpu_count; }

void on_gpu(const std::function<void()>& body) { on_stand_in({.seed = next_seed()}, body); }

void on_gpu_every_way(const std::function<void()>& body) {
  on_gpu(body);
  on_stand_in({.timing = stand_in::pace::lazy,
               .seed = next_seed(),
               .fence_device_memory = true,
               .most_groups = 2},
              body);
}

}  // namespace test
