#include <cstddef>
#include <cstdint>

#include <shardstep/comm/detail/agreed_order.hpp>

#include "support/catch.hpp"

namespace {

using shardstep::detail::agreed_order;

/// Makes the calls of one iteration, whose checksums share their low bits in fours, and returns
/// how many were expected.
std::size_t expected_in_iteration(agreed_order& order, std::size_t calls) {
  std::size_t expected = 0;
  for (std::uint64_t call = 1; call <= calls; ++call) {
    const std::uint64_t sum = (call << 32U) + (call / 4 * 5);
    expected += order.expects(sum) ? 1U : 0U;
    order.append(sum);
  }
  return expected;
}

TEST_CASE("an order that repeats is expected in full, however its checksums collide") {
  agreed_order order;
  constexpr std::size_t calls = agreed_order::capacity - 1;
  CHECK(expected_in_iteration(order, calls) == 0);
  CHECK(expected_in_iteration(order, calls) == calls - 1);  // The first call is new after the last.
  CHECK(expected_in_iteration(order, calls) == calls);
}

TEST_CASE("an order that outgrows the table is forgotten, and a short one is learnt afterwards") {
  agreed_order order;
  CHECK(expected_in_iteration(order, 3 * agreed_order::capacity) == 0);
  CHECK(expected_in_iteration(order, 10) == 0);
  CHECK(expected_in_iteration(order, 10) == 9);
}

}  // namespace
