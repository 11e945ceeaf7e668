#include <shardstep/cpu/device.hpp>

#include <string>
#include <vector>

#include "support/calls.hpp"
#include "support/catch.hpp"
#include "support/isas.hpp"
#include "support/refusal.hpp"

namespace {

namespace ss = shardstep;
using ss::isa_id;
using test::contains;
using test::refusal;

/// The one refusal that every kind of call on `device` gives, having changed nothing.
template <class Error>
std::string refusal_on(const test::device& device) {
  const test::recipe how{ss::adamw{}, test::format::bf16};
  const test::tensor before = test::random_tensor(how, 40);
  std::vector tensors{before};
  test::tensor& tensor = tensors[0];
  std::string said = refusal<Error>([&] { test::step(device, how.rule, {.step = 1}, tensor); });
  CHECK(refusal<Error>([&] { test::step_list(device, how.rule, {.step = 1}, tensors); }) == said);
  CHECK(refusal<Error>([&] { test::grad_norm(device, tensor.gradient); }) == said);
  CHECK(refusal<Error>([&] { test::convert(device, tensor.weights, tensor.working); }) == said);
  CHECK(difference(tensor, before) == test::none);
  return said;
}

}  // namespace

TEST_CASE("an ISA that this CPU lacks is an error") {
  int absent = 0;
  for (const isa_id id : test::all_isas) {
    if (!ss::detail::cpu_supports(id)) {
      ++absent;
      CHECK_THAT(refusal_on<ss::resource_error>({.force_isa = id}),
                 contains("force_isa asks for " + std::string{name_of(id)} +
                          ", which this CPU cannot run"));
    }
  }
  REQUIRE(absent > 0);  // No CPU has both NEON and AVX2.
}

TEST_CASE("a device whose type names an ISA has no other") {
  using scalar_device = ss::cpu<ss::isa::scalar>;
  CHECK(scalar_device{}.active_isa() == isa_id::scalar);
  for (const test::device& other : test::every_isa()) {
    if (other.force_isa != isa_id::scalar) {
      CHECK_FALSE(scalar_device::can_run(other.force_isa));
      CHECK_THAT(refusal<ss::resource_error>(
                     [&] { return scalar_device{.force_isa = other.force_isa}.active_isa(); }),
                 contains(test::name_of(other) + ", but this device has no such kernels"));
    }
  }
}

TEST_CASE("a negative thread count is an error") {
  CHECK_THAT(refusal_on<ss::usage_error>({.threads = -2}), contains("threads is -2"));
  CHECK_THAT(refusal([] { return test::device{.threads = -2}.thread_count(); }),
             contains("threads is -2"));
}

TEST_CASE("ranks divide an automatic thread count, and keep an explicit one") {
  const ss::thread_limits limits = ss::current_thread_limits();
  CHECK(test::device{}.thread_count() == limits.threads_per_rank());
  CHECK(test::device{}.shared_by(2).threads == limits.threads_per_rank(2));
  CHECK(test::device{}.shared_by(100'000).threads == 1);
  CHECK(test::device{.threads = 100}.shared_by(4).thread_count() == 100);
  CHECK(test::device{.force_isa = isa_id::scalar}.shared_by(2).force_isa == isa_id::scalar);
  CHECK_THAT(refusal([] { return test::device{}.shared_by(0); }), contains("by 0 ranks"));
}

// SHARDSTEP_ISA is read once, so CTest runs each case below in its own process, with its own value.

TEST_CASE("the automatic ISA is the widest that runs", "[.][automatic]") {
  CHECK(test::device{}.active_isa() == test::every_isa().back().force_isa);
}

TEST_CASE("SHARDSTEP_ISA overrides the choice, and force_isa overrides it", "[.][scalar]") {
  CHECK(test::device{}.active_isa() == isa_id::scalar);
  for (const test::device& device : test::every_isa()) {
    CHECK(device.active_isa() == device.force_isa);
  }
}

TEST_CASE("an unknown SHARDSTEP_ISA is an error on every call", "[.][unknown]") {
  CHECK_THAT(refusal_on<ss::usage_error>({}),
             contains("unknown ISA 'sse9' in SHARDSTEP_ISA; use auto, scalar"));
}

TEST_CASE("a SHARDSTEP_ISA that this CPU lacks is an error on every call", "[.][absent]") {
  const std::string absent = ss::detail::cpu_supports(isa_id::neon) ? "avx2" : "neon";
  CHECK_THAT(refusal_on<ss::resource_error>({}),
             contains("SHARDSTEP_ISA asks for " + absent + ", which this CPU cannot run"));
}
