#include <array>
#include <chrono>
#include <cstddef>
#include <exception>
#include <limits>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/comm/threads.hpp>
#include <shardstep/comm/with_overlap.hpp>

#include "comm/contract.hpp"
#include "comm/hidden_library.hpp"
#include "comm/mailbox.hpp"
#include "support/catch.hpp"
#include "support/refusal.hpp"

namespace {

namespace ss = shardstep;
using seconds = std::chrono::duration<double>;
using strings = std::vector<std::string>;
using test::contains;
using test::refusal;

static_assert(ss::communicator<ss::single_rank> && ss::communicator<ss::thread_communicator> &&
              ss::communicator<ss::communicator_ref> && ss::communicator<test::mailbox>);
static_assert(!ss::communicator<int>);
static_assert(std::is_nothrow_move_constructible_v<ss::thread_communicator> &&
              !std::is_copy_constructible_v<ss::thread_communicator> &&
              !std::is_move_assignable_v<ss::thread_communicator> &&
              !std::is_move_constructible_v<ss::with_overlap>);

std::size_t slot_of(const auto& ranks) { return static_cast<std::size_t>(ranks.rank()); }

std::string result_of(const test::rank_work& work, ss::communicator_ref ranks) {
  try {
    return work(ranks, [] {});
  } catch (const std::exception& error) {
    return error.what();
  }
}

strings launch_single(int /*size*/, seconds /*timeout*/, const test::rank_work& work) {
  ss::single_rank alone;
  return {result_of(work, alone)};
}

strings launch_mailboxes(int size, seconds /*timeout*/, const test::rank_work& work) {
  strings results(static_cast<std::size_t>(size));
  test::mailbox::run(size,
                     [&](test::mailbox& self) { results[slot_of(self)] = result_of(work, self); });
  return results;
}

/// Arguments that describe no exchange are refused, and the communicator goes on working.
void check_bad_arguments(ss::communicator_ref alone) {
  const std::array<std::byte, 16> from{};
  std::array<std::byte, 7> to{std::byte{1}};
  const auto four = std::span{from}.first(4);
  CHECK_THAT(refusal([&] { alone.broadcast(to, 5); }), contains("rank 5"));
  CHECK_THAT(refusal([&] { alone.broadcast(to, -1); }), contains("rank -1"));
  CHECK_THAT(refusal([&] { alone.all_gather(four, to); }), contains("4") && contains("7"));
  CHECK_THAT(refusal([&] { alone.all_to_all(four, 4, to); }), contains("4") && contains("7"));
  CHECK(to[0] == std::byte{1});
  CHECK(ss::gather_values(alone, 9) == std::vector{9});
}

}  // namespace

TEST_CASE("single_rank keeps the contract") { test::check_data_contract({launch_single}, 1); }

TEST_CASE("a user's own communicator keeps the contract through communicator_ref") {
  test::check_data_contract({launch_mailboxes}, GENERATE(1, 3));
}

TEST_CASE("with_overlap keeps the contract") {
  const auto launch = [](int size, seconds timeout, const test::rank_work& work) {
    return test::launch_threads(size, timeout, [&](ss::communicator_ref inner, const auto& stall) {
      ss::with_overlap wrapped(inner);
      return work(wrapped, stall);
    });
  };
  test::check_data_contract({launch}, 3);
  test::check_failure_contract({launch}, 2);
}

TEST_CASE("thread ranks keep the contract") {
  test::check_data_contract({test::launch_threads}, GENERATE(1, 2, 3, 5));
}

TEST_CASE("thread ranks name a rank that fails") {
  test::check_failure_contract({test::launch_threads}, GENERATE(2, 4));
}

TEST_CASE("thread ranks refuse sizes and roots that do not fit") {
  check_bad_arguments(ss::thread_communicator::create(1).front());
}

TEST_CASE("single_rank refuses sizes and roots that do not fit") {
  ss::single_rank alone;
  check_bad_arguments(alone);
}

TEST_CASE("run_ranks tells the others why a rank failed, and rethrows that rank's exception") {
  const int culprit = GENERATE(0, 2);
  strings errors(3);
  const auto work = [&](ss::thread_communicator& self) {
    (void)ss::gather_values(self, 1);
    if (self.rank() == culprit) {
      throw std::out_of_range("no batch 7");
    }
    errors[slot_of(self)] =
        refusal<ss::communication_error>([&] { (void)ss::gather_values(self, 2); });
    throw std::runtime_error("a consequence");
  };
  CHECK(refusal<std::out_of_range>([&] { ss::run_ranks(3, work); }) == "no batch 7");
  CHECK_THAT(errors[1], contains("rank " + std::to_string(culprit)) && contains("no batch 7"));
}

TEST_CASE("run_ranks passes on an exception of any type") {
  struct foreign {};
  const auto work = [](ss::thread_communicator& self) {
    if (self.rank() == 1) {
      throw foreign{};
    }
    (void)ss::gather_values(self, 1);
  };
  CHECK_THROWS_AS(ss::run_ranks(2, work), foreign);
}

TEST_CASE("run_ranks runs rank 0 on the calling thread, and gather_values keeps rank order") {
  std::vector<std::vector<double>> seen(3);
  std::vector<std::thread::id> threads(3);
  const auto work = [&](ss::thread_communicator& self) {
    threads[slot_of(self)] = std::this_thread::get_id();
    seen[slot_of(self)] = ss::gather_values(self, 0.5 + self.rank());
  };
  ss::run_ranks(3, work, {.timeout = seconds{std::numeric_limits<double>::infinity()}});
  CHECK(threads[0] == std::this_thread::get_id());
  CHECK(seen == std::vector(3, std::vector{0.5, 1.5, 2.5}));
}

TEST_CASE("communicator_ref knows how many ranks share the process") {
  auto threads = ss::thread_communicator::create(3);
  const ss::communicator_ref last = threads.back();
  CHECK(last.rank() == 2);
  CHECK(last.ranks_in_process() == 3);

  std::vector<int> shared(2);
  test::mailbox::run(2, [&](test::mailbox& self) {
    shared[slot_of(self)] = ss::communicator_ref(self).ranks_in_process();
  });
  CHECK(shared == std::vector{1, 1});
}

TEST_CASE("thread ranks refuse a bad count or timeout") {
  const auto create = [](int ranks, double timeout) {
    return refusal([&] { (void)ss::thread_communicator::create(ranks, {seconds{timeout}}); });
  };
  CHECK_THAT(create(0, 1.0), contains("ranks is 0"));
  CHECK_THAT(create(-3, 1.0), contains("ranks is -3"));
  CHECK_THAT(create(2, 0.0), contains("timeout is 0"));
  CHECK_THAT(create(2, -1.5), contains("timeout is -1.5"));
  CHECK_THAT(create(2, std::numeric_limits<double>::quiet_NaN()), contains("timeout is nan"));
}

TEST_CASE("a program and a shared library agree on whether buffers were abandoned") {
  CHECK(test::buffers_abandoned_in_library() == &ss::detail::buffers_abandoned);
}
