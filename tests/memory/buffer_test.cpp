#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <utility>

#include <shardstep/cpu/backend.hpp>
#include <shardstep/memory/buffer.hpp>

#include "memory/counting_resource.hpp"
#include "support/catch.hpp"
#include "support/refusal.hpp"

namespace test {

namespace ss = shardstep;

TEST_CASE("a buffer is aligned and zeroed, whether small or on huge pages") {
  const auto size = GENERATE(as<std::size_t>{}, 1, 257, (1U << 19U) - 1, 1U << 19U, 1'500'001);
  counting_resource dirty;
  auto* const memory = GENERATE(true, false) ? &dirty : nullptr;
  CAPTURE(size, memory);
  ss::buffer<float> floats(ss::cpu<>{.threads = 2}, size, memory);
  CHECK(floats.size() == size);
  CHECK(floats.bytes() == 4 * size);
  CHECK(dirty.in_use() == (memory != nullptr ? 4 * size : 0));
  CHECK(reinterpret_cast<std::uintptr_t>(floats.span().data()) % 64 == 0);
  CHECK(std::ranges::all_of(floats.span(), [](float value) { return value == 0; }));
}

TEST_CASE("large buffers made in a row start at different offsets in their huge pages") {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  std::set<std::uintptr_t> offsets;
  for (int count = 0; count < 8; ++count) {
    const ss::buffer<float> floats(ss::cpu<>{}, huge_page);
    offsets.insert(reinterpret_cast<std::uintptr_t>(floats.span().data()) % huge_page);
  }
  CHECK(offsets.size() == 8);
}

TEST_CASE("a buffer's memory goes back once, after moves") {
  counting_resource memory;
  CHECK(ss::buffer<ss::bf16>(ss::cpu<>{}, 0, &memory).span().empty());
  CHECK(memory.requests() == 0);
  {
    ss::buffer<ss::bf16> first(ss::cpu<>{}, 10, &memory);
    ss::buffer<ss::bf16> second(ss::cpu<>{}, 300, &memory);
    second = std::move(first);
    CHECK(second.size() == 10);
    CHECK(memory.in_use() == 20);
  }
  CHECK(memory.in_use() == 0);
}

TEST_CASE("a buffer that cannot be had is a resource_error that gives its size") {
  counting_resource memory(1000);
  // The second size in bytes would wrap around to 4.
  for (const std::size_t size : {std::size_t{251}, (SIZE_MAX / 4) + 2}) {
    CHECK_THAT(
        refusal<ss::resource_error>([&] { (void)ss::buffer<float>(ss::cpu<>{}, size, &memory); }),
        contains(std::to_string(size)));
  }
}

}  // namespace test
