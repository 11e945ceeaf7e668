// The moving average of the weights, in their place and in a file.

#include <cstddef>
#include <string>
#include <vector>

#include <shardstep/io.hpp>

#include "groups/group_job.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::groups {
namespace {

TEST_CASE("the EMA is of the full-precision weights, and changes nothing else") {
  for (const ss::precision_id precision :
       {ss::precision_id::mixed_bf16, ss::precision_id::split, ss::precision_id::pure_bf16}) {
    CAPTURE(precision);
    group_job run{.precision = precision};
    tensors expected;
    const results averaged = on_cpu(run, [&](rank_loop& loop) {
      for (int iteration = 1; iteration <= run.iterations; ++iteration) {
        loop.run_to(iteration);
        const tensors weights = loop.snapshot().weights;
        expected = iteration == 1 ? weights : expected;
        for (std::size_t t = 0; t < weights.size(); ++t) {
          for (std::size_t i = 0; i < weights[t].size(); ++i) {
            const volatile float change = 0.25F * (weights[t][i] - expected[t][i]);  // Not fused.
            expected[t][i] += change;
          }
        }
      }
      return loop.snapshot();
    });
    CHECK(test::difference(averaged.ema, expected) == none);
    CHECK(test::difference(averaged.ema_working, rounded(precision, expected)) == none);

    run.options.ema_decay.reset();
    const results plain = on_cpu(run);
    CHECK(test::difference(averaged.weights, plain.weights) == none);
    CHECK(test::difference(averaged.working, plain.working) == none);
  }
}

TEST_CASE("an export has the EMA while that is swapped in") {
  const scratch_folder folder;
  const std::string file = folder.path() + "/ema.safetensors";
  const results trained = on_cpu(at({}, 3, 2), [&](rank_loop& loop) {
    results seen = loop.finish();
    engine_of(loop).swap_ema(true);
    ss::export_weights(loop, file);
    return seen;
  });
  const results loaded = on_cpu({}, [&](rank_loop& loop) {
    loop.run_to(1);
    ss::load_weights(loop, file);
    return loop.snapshot();
  });
  CHECK(test::difference(loaded.weights, trained.ema) == none);
}

TEST_CASE("what would lose the weights or the EMA is refused, and changes nothing") {
  const scratch_folder folder;
  const results seen = on_cpu({}, [&](rank_loop& loop) {
    ss::detail::engine& optimizer = engine_of(loop);
    CHECK_THAT(error_of([&] { optimizer.swap_ema(true); }), contains("before its first step"));
    loop.run_to(2);
    CHECK_THAT(error_of([&] { optimizer.swap_ema(false); }), contains("it is out already"));
    {
      const auto held = optimizer.gather(ss::unit_id{0});
      CHECK_THAT(error_of([&] { optimizer.swap_ema(true); }), contains("release them first"));
    }
    optimizer.swap_ema(true);
    const std::vector<float> values(3);
    const auto no_fill = [](ss::tensor_id, std::size_t, std::span<float>) {};
    for (const std::function<void()>& call : std::vector<std::function<void()>>{
             [&] { optimizer.step({}); }, [&] { optimizer.write(ss::tensor_id{0}, 0, values); },
             [&] { optimizer.initialize(no_fill); },
             [&] { ss::save_checkpoint(loop, folder.path()); },
             [&] { ss::load_weights(loop, folder.path()); }}) {
      CHECK_THAT(error_of(call), contains("usage_error") && contains("call swap_out_ema first"));
    }
    optimizer.swap_ema(false);
    return loop.finish();
  });
  CHECK(difference(seen, on_cpu({})) == none);

  group_job run;
  run.options.ema_decay = 1.5;
  CHECK_THAT(error_of([&] { on_cpu(run); }), contains("ema_decay = 1.5"));
  run.options.ema_decay.reset();
  on_cpu(run, [](rank_loop& loop) {
    CHECK_THAT(error_of([&] { engine_of(loop).swap_ema(true); }),
               contains("set options.ema_decay"));
    return results{};
  });
}

}  // namespace
}  // namespace test::groups
