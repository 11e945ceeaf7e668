// Local work that fails on one rank, inside a collective call, is an exception on every rank.

#include <array>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory_resource>
#include <stdexcept>
#include <string>
#include <vector>

#include <unistd.h>

#include "hangs/ranks.hpp"
#include "io/calls.hpp"
#include "memory/counting_resource.hpp"
#include "support/catch.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

using outcomes = std::vector<std::string>;

struct pool_full : ss::resource_error {
  using resource_error::resource_error;
};

/// The most derived of these types that `call` throws, and the message.
std::string caught_from(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::out_of_range& thrown) {
    return std::string{"out_of_range: "} + thrown.what();
  } catch (const ss::usage_error& thrown) {
    return std::string{"usage_error: "} + thrown.what();
  } catch (const pool_full& thrown) {
    return std::string{"pool_full: "} + thrown.what();
  } catch (const ss::resource_error& thrown) {
    return std::string{"resource_error: "} + thrown.what();
  } catch (const ss::communication_error& thrown) {
    return std::string{"communication_error: "} + thrown.what();
  } catch (const ss::error& thrown) {
    return std::string{"error: "} + thrown.what();
  }
  return "nothing";
}

/// What each of three ranks catches from `call(ranks, guilty)`, in which rank 1 is guilty. The
/// communicator must still work afterwards.
outcomes caught_on_each(const std::function<void(ss::communicator_ref, bool)>& call) {
  return launch_ranks(3, std::chrono::seconds{60}, [&](ss::communicator_ref ranks, const auto&) {
    std::string caught = caught_from([&] { call(ranks, ranks.rank() == 1); });
    (void)ss::gather_values(ranks, 0);
    return caught;
  });
}

std::string from_rank_1(const std::string& text) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return text + " (on rank 1) [host " + host.data() + "]";
}

template <class Exception>
class throwing_resource final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    throw Exception("mine");
  }
  void do_deallocate(void* /*block*/, std::size_t /*bytes*/, std::size_t /*alignment*/) override {}
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

template <class Exception>
outcomes caught_from_fill() {
  return caught_on_each([](ss::communicator_ref ranks, bool guilty) {
    make_optimizer(job_at(3, 3).how, ranks)->initialize([&](auto&&...) {
      if (guilty) {
        throw Exception("mine");
      }
    });
  });
}

template <class Exception>
outcomes caught_from_allocator() {
  return caught_on_each([](ss::communicator_ref ranks, bool guilty) {
    throwing_resource<Exception> memory;
    setup how = job_at(2, 3).how;
    how.options.memory = guilty ? &memory : nullptr;
    make_optimizer(how, ranks);
  });
}

}  // namespace

TEST_CASE("an exception from fill stays itself on its rank, and gives the others its message") {
  const std::string elsewhere = from_rank_1("communication_error: mine");
  CHECK(caught_from_fill<std::out_of_range>() ==
        outcomes{elsewhere, "out_of_range: mine", elsewhere});
  CHECK(caught_from_fill<ss::usage_error>() == outcomes{elsewhere, "usage_error: mine", elsewhere});
}

TEST_CASE("an exception from the allocator stays itself, and is a resource error elsewhere") {
  const std::string elsewhere = from_rank_1("resource_error: mine");
  CHECK(caught_from_allocator<std::out_of_range>() ==
        outcomes{elsewhere, "out_of_range: mine", elsewhere});
  CHECK(caught_from_allocator<pool_full>() == outcomes{elsewhere, "pool_full: mine", elsewhere});
}

TEST_CASE("an exception from name_in_file is the same error on every rank") {
  CHECK(caught_on_each([](ss::communicator_ref ranks, bool guilty) {
          setup how = job_at(3, 3).how;
          how.layout = {};
          how.layout.add_unit("u", {{.name = "w", .shape = {}}});
          load_weights(*make_optimizer(how, ranks), FIXTURES "/checkpoint_v1",
                       [&](const std::string&) -> std::string {
                         return guilty ? throw std::out_of_range("mine") : "scalar";
                       });
        }) == outcomes(3, from_rank_1("error: mine")));
}

TEST_CASE("an error of the library's has the same type and text on every rank") {
  CHECK(caught_on_each([](ss::communicator_ref ranks, bool guilty) {
          setup how = job_at(2, 3).how;
          how.threads = guilty ? -1 : 1;
          make_optimizer(how, ranks);
        }) == outcomes(3, from_rank_1("usage_error: shardstep: threads is -1; give a positive "
                                      "count, or 0 for automatic")));
}

TEST_CASE("a container that one rank cannot allocate is refused on all") {
  const outcomes caught = caught_on_each([](ss::communicator_ref ranks, bool guilty) {
    counting_resource memory{guilty ? 0 : SIZE_MAX};
    const ss::state_shard<ss::precision::fp32> states(
        {small_model(), ss::zero<1>{}, ranks.rank(), 3}, ranks, 2, {.memory = &memory});
  });
  CHECK_THAT(caught[0],
             contains("resource_error: shardstep: cannot allocate") && contains(from_rank_1("")));
  CHECK(caught == outcomes(3, caught[0]));
}

}  // namespace test
