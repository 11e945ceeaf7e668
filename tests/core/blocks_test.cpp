#include <shardstep/core/blocks.hpp>

#include <cstddef>
#include <limits>
#include <vector>

#include "support/catch.hpp"

namespace {

namespace ss = shardstep;
using ss::block_size;

constexpr std::size_t two_to_32 = std::size_t{1} << 32U;

}  // namespace

TEST_CASE("parts tile any size evenly, and are cut only on block boundaries") {
  const std::vector<std::size_t> sizes{0,
                                       1,
                                       255,
                                       256,
                                       257,
                                       1000,
                                       65'536,
                                       100'003,
                                       (two_to_32 / 2) + 17,
                                       (5 * two_to_32) + 17,
                                       std::numeric_limits<std::size_t>::max()};
  for (const std::size_t size : sizes) {
    for (const std::size_t count : {1U, 2U, 3U, 5U, 64U, 1000U}) {
      CAPTURE(size, count);
      const std::size_t even = size / count;
      std::size_t covered = 0;
      for (std::size_t index = 0; index < count; ++index) {
        const ss::index_range range = ss::part{index, count}.of(size);
        REQUIRE(range.begin == covered);
        REQUIRE(range.end >= range.begin);
        REQUIRE((range.end % block_size == 0 || range.end == size));
        REQUIRE((range.size() > even ? range.size() - even : even - range.size()) < 2 * block_size);
        covered = range.end;
      }
      REQUIRE(covered == size);
    }
  }
}

TEST_CASE("a part that does not exist is an error") {
  REQUIRE_THROWS_WITH((ss::part{3, 3}.of(1000)), test::contains("no part 3 of 3"));
  REQUIRE_THROWS_AS((ss::part{0, 0}.of(1000)), ss::usage_error);
}

TEST_CASE("clipping keeps the indices that two ranges share") {
  constexpr ss::index_range range{10, 20};
  CHECK(range.clipped_to({15, 30}) == ss::index_range{15, 20});
  CHECK(range.clipped_to({0, 11}) == ss::index_range{10, 11});
  CHECK(range.clipped_to({0, 30}) == range);
  CHECK(range.clipped_to({20, 30}).empty());
  CHECK(range.clipped_to({0, 5}).empty());
}

TEST_CASE("the parts of a sequence visit each element once, also past 2^32") {
  const std::vector<std::size_t> sizes{0, 3, two_to_32 + 17, 0, 0, 256, 257, 3 * two_to_32, 1, 0};
  ss::detail::block_sequence sequence;
  for (const std::size_t size : sizes) {
    sequence.push_back(size);
  }
  for (const std::size_t count : {1U, 2U, 3U, 4U, 1000U}) {
    std::vector<std::size_t> covered(sizes.size());
    for (std::size_t index = 0; index < count; ++index) {
      sequence.for_each_in(ss::part{index, count}.of(sequence.padded_size()),
                           [&](std::size_t array, ss::index_range range) {
                             REQUIRE(range.begin == covered.at(array));
                             REQUIRE(range.begin % block_size == 0);
                             REQUIRE(range.end > range.begin);
                             covered.at(array) = range.end;
                           });
    }
    REQUIRE(covered == sizes);
  }
}
