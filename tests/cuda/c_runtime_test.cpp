// The C API's Muon, and its statuses for what goes wrong on a GPU. Stand-in only.

#include <array>
#include <cstddef>

#include "cuda/c_gpu.hpp"
#include "cuda/on_stand_in.hpp"
#include "support/catch.hpp"

namespace test::c {

TEST_CASE("C's Muon runs on the GPU") {
  job run{
      .rules = {shardstep_default_rule(SHARDSTEP_MUON), shardstep_default_rule(SHARDSTEP_ADAMW)},
      .precision = SHARDSTEP_FP32,
      .stage = 2};
  run.rules[0].products = SHARDSTEP_PRODUCTS_FP32;
  on_gpu([&] {
    const record found = run_on_one_gpu(run, 2);
    const record expected = run_on_threads(run, 2);
    REQUIRE(found.size() == expected.size());
    for (std::size_t i = 0; i < found.size(); ++i) {
      // The products are added in another order, and a step moves a weight by about 1e-3.
      REQUIRE_THAT(found[i], WithinAbs(expected[i], 1e-5));
    }
  });
}

TEST_CASE("what a GPU cannot do has a status in C") {
  on_gpu([] {
    const gpu device;
    const device_bytes memory = allocate_on_device(64);
    const shardstep_context context = shardstep_default_context(1);
    const shardstep_rule sgd = shardstep_default_rule(SHARDSTEP_SGD);
    const shardstep_arrays arrays{4, memory.get(), nullptr, memory.get() + 32, {}};
    CHECK_THAT(refusal(shardstep_step(device.get(), &sgd, &context, SHARDSTEP_FP32, &arrays),
                       SHARDSTEP_RESOURCE_ERROR),
               contains("built without sgd"));
    const shardstep_rule adamw = shardstep_default_rule(SHARDSTEP_ADAMW);
    CHECK_THAT(refusal(shardstep_step(device.get(), &adamw, &context, SHARDSTEP_SPLIT, &arrays),
                       SHARDSTEP_RESOURCE_ERROR),
               contains("built without the precision split"));

    const auto convert = [&](const void* from) {
      return shardstep_convert(device.get(), SHARDSTEP_FLOAT, from, SHARDSTEP_BF16, memory.get(),
                               4);
    };
    const std::array<float, 4> on_host{};
    CHECK_THAT(refusal(convert(on_host.data())), contains("host"));
    stand_in::fail_call_after(0);
    const shardstep_status status = convert(memory.get() + 32);
    CHECK_THAT(refusal(status, SHARDSTEP_DEVICE_ERROR), contains(stand_in::take_failed_call()));

    bool aborted = false;
    CHECK_THAT(refusal(shardstep_ranks_nccl_aborted(one_rank().get(), &aborted)),
               contains("not over NCCL"));
  });
}

}  // namespace test::c
