// What splitting and random rounding promise.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include <shardstep/steps.hpp>
#include <shardstep/storage/parameter_bytes.hpp>

#include "storage/stored.hpp"
#include "support/catch.hpp"
#include "support/half_reference.hpp"
#include "support/isas.hpp"
#include "support/refusal.hpp"

namespace test {
namespace {

namespace ss = shardstep;

/// On gradients of 1, its first step takes `lr` off each weight.
constexpr ss::adamw subtracting(double lr) {
  return {.lr = lr, .beta1 = 0, .beta2 = 0, .eps = 0, .weight_decay = 0};
}

double mean_of(const floats& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

TEST_CASE("split weights lose no bit, and their bf16 half rounds ties away from zero") {
  const half_reference& bf16 = half_reference::of(format::bf16);
  floats cases = bf16.hard_cases();
  std::erase_if(cases, [](float value) { return std::isnan(value); });
  floats nearest = cases;
  for (float& value : nearest) {
    const bool is_tie = bits_of(value) % 0x10000 == 0x8000;
    value = bf16.widen(bf16.narrow(is_tie ? float_from(bits_of(value) + 1) : value));
  }

  const stored written(storages::split, ss::lion{.lr = 0}, cases);
  const auto same_bits = [](float a, float b) { return bits_of(a) == bits_of(b); };
  CHECK(std::ranges::equal(written.weights(), cases, same_bits));
  CHECK(std::ranges::equal(written.working(), nearest, same_bits));
  for (const auto& on : every_isa()) {
    stored stepped = written;
    stepped.step({.step = 1}, on);
    CHECK(stepped == written);
  }
}

TEST_CASE("a split weight whose bf16 half is zeroed is zero, whatever its remainder") {
  std::vector<ss::bf16> working(100, ss::bf16(-0.0F));
  std::fill_n(working.begin(), 50, ss::bf16(0.0F));
  std::vector<std::int16_t> remainder(100, -12345);
  const std::vector<ss::bf16> gradient(100);
  floats momentum(100);
  const ss::split_weights weights{std::span{working}, std::span{remainder}};
  ss::step(ss::cpu<>{}, ss::lion{}, {.step = 1}, weights, std::span{gradient}, std::span{momentum});
  floats values(100, 1.0F);
  weights.read(values);
  CHECK(values == floats(100));
}

TEST_CASE("random rounding is unbiased, over elements and over steps") {
  struct grid {
    storages kind;
    float start;
    double gap;
  };
  for (const auto& [kind, start, gap] :
       {grid{storages::pure_bf16, 1.5F, 0x1p-7}, grid{storages::pure_bf16, -1.5F, 0x1p-7},
        grid{storages::compact, 1.5F, 0x1p-15}, grid{storages::fp16_alone, -1.5F, 0x1p-10},
        grid{storages::fp16_alone, 0x1p-20F, 0x1p-24}, grid{storages::fp16_alone, 0, 0x1p-24}}) {
    for (const double fraction : {0x1p-8, 0.25, 0.5, 0.9375}) {
      CAPTURE(name_of(kind), start, fraction);
      const auto is_unbiased = [&](const floats& rounded) {
        const double error =
            std::sqrt(fraction * (1 - fraction) / static_cast<double>(rounded.size()));
        return std::fabs((start - mean_of(rounded)) / gap - fraction) < 4 * error;
      };
      stored many(kind, subtracting(fraction * gap), floats(1U << 16U, start));
      many.set_gradient(floats(1U << 16U, 1.0F));
      many.step({.step = 1});
      CHECK(is_unbiased(many.weights()));

      stored one(kind, subtracting(fraction * gap), {start});
      one.set_gradient({1.0F});
      floats outcomes;
      for (int step = 1; step <= 2000; ++step) {
        stored trial = one;
        trial.step({.step = step});
        outcomes.push_back(trial.weights()[0]);
      }
      CHECK(is_unbiased(outcomes));
    }
  }
}

TEST_CASE("draws are unrelated across buffers, neighbours, seeds, steps and tensors") {
  constexpr std::size_t size = 1U << 16U;
  // The weight and both states land half way between two bf16 values.
  const ss::adamw rule{
      .lr = 0x1p-8, .beta1 = 0.5 - 0x1p-9, .beta2 = 0.5 - 0x1p-9, .weight_decay = 0};
  const auto went_up = [&](const ss::step_context& context) {
    stored tensor(storages::pure_bf16, rule, floats(size, 1.5F));
    tensor.set_gradient(floats(size, 1.0F));
    tensor.step(context);
    std::vector<floats> signs{tensor.weights(), tensor.state(0), tensor.state(1)};
    for (floats& buffer : signs) {
      const float lower = std::ranges::min(buffer);
      std::ranges::transform(buffer, buffer.begin(), [&](float x) { return x > lower ? 1 : -1; });
    }
    return signs;
  };
  std::vector<floats> draws = went_up({.step = 1});
  for (const ss::step_context other : {ss::step_context{.step = 2},
                                       {.step = 1, .seed = 1},
                                       {.step = 1, .seed = 1ULL << 32U},
                                       {.step = 1, .tensor_id = 1},
                                       {.step = 1, .first_index = 1},
                                       {.step = 1, .first_index = 2},
                                       {.step = 1, .first_index = 16},
                                       {.step = 1, .first_index = 768},
                                       {.step = 1, .first_index = 1U << 20U}}) {
    draws.push_back(went_up(other)[1]);
  }
  // Neighbours share a hash, so try each buffer against the other buffers of the next element.
  for (std::size_t buffer = 0; buffer < 3; buffer += 2) {
    draws.push_back(went_up({.step = 1, .first_index = 1})[buffer]);
  }
  for (std::size_t a = 0; a < draws.size(); ++a) {
    for (std::size_t b = 0; b < a; ++b) {
      CAPTURE(a, b);
      const double agreement =
          std::inner_product(draws[a].begin(), draws[a].end(), draws[b].begin(), 0.0);
      CHECK(std::fabs(agreement) < 4 * std::sqrt(size));
    }
  }
}

TEST_CASE("updates of 1e-6, far below a weight's last bit, add up on average") {
  constexpr int steps = 2000;
  for (const storages kind : {storages::pure_bf16, storages::compact, storages::fp16_alone}) {
    CAPTURE(name_of(kind));
    stored tensor(kind, subtracting(1e-6), floats(1U << 14U, 0.75F));
    tensor.set_gradient(floats(1U << 14U, 1.0F));
    for (int step = 1; step <= steps; ++step) {
      tensor.step({.step = step});
    }
    // fp32 itself rounds each update to 17 of its units of 2^-24, which is 1.3% more.
    CHECK(std::fabs((0.75 - mean_of(tensor.weights())) / (steps * 17 * 0x1p-24) - 1) < 0.04);
  }
}

TEST_CASE("threads, and the loops for arrays beyond the cache, change no bit") {
  constexpr std::size_t size = (std::size_t{1} << 21U) + 77;
  const floats values = random_floats(3, size);
  for (const storages kind : {storages::split, storages::pure_bf16, storages::compact}) {
    CAPTURE(name_of(kind));
    stored before(kind, ss::adamw{}, values);
    before.set_gradient(values);
    stored expected = before;
    for (std::size_t first = 0; first < size; first += 1U << 14U) {
      expected.step({.step = 1, .first_index = first}, {.threads = 1},
                    {{first, std::min(first + (1U << 14U), size)}});
    }
    for (const auto& on : every_isa(3)) {
      stored tensor = before;
      tensor.step({.step = 1}, on);
      CHECK(tensor == expected);
    }
  }
}

TEST_CASE("a list's tensors are rounded as if their ids counted up from the step's") {
  stored twin(storages::pure_bf16, ss::adamw{}, random_floats(1, 500));
  twin.set_gradient(random_floats(2, 500));
  // Against the order of memory, and enough for the list to sort itself.
  std::vector<stored> listed(50, twin);
  std::ranges::reverse(listed);
  stored::step_list(listed, {.step = 1, .seed = 9, .tensor_id = 40, .first_index = 7});
  for (std::size_t k = 0; k < listed.size(); ++k) {
    stored alone = twin;
    alone.step({.step = 1, .seed = 9, .tensor_id = 40 + k, .first_index = 7});
    CHECK(listed[k] == alone);
  }
  CHECK_FALSE(listed[0] == listed[1]);
}

TEST_CASE("remainders and moment blocks of the wrong length are refused") {
  std::vector<ss::bf16> working(33);
  const std::vector<ss::bf16> gradient(33);
  std::vector<std::int8_t> remainder(33);
  std::vector<ss::moment_block> blocks(2);
  const auto step_with = [&](std::size_t remainders, std::size_t block_count,
                             std::uint64_t first = 0) {
    return refusal([&] {
      ss::step(ss::cpu<>{}, ss::adamw{}, {.step = 1, .first_index = first},
               ss::split_weights{std::span{working}, std::span{remainder}.first(remainders)},
               std::span{gradient}, std::span{blocks}.first(block_count));
    });
  };
  CHECK_THAT(step_with(33, 2), contains("nothing was thrown"));
  CHECK_THAT(step_with(32, 2), contains("32 in the remainders"));
  CHECK_THAT(step_with(33, 1), contains("need 2 moment blocks, not 1"));
  CHECK_THAT(step_with(33, 2, 48), contains("at multiples of 32"));

  const ss::split_weights weights{std::span{working}, std::span{remainder}};
  CHECK_THAT(refusal([&] { weights.write(floats(34)); }), contains("34 values, 33 16-bit weights"));
  CHECK_THAT(refusal([&] { blocks[0].assign(floats(33), floats(33)); }), contains("at most 32"));
}

TEST_CASE("the precisions take the bytes that they are named for") {
  const auto total = [](const char* name, std::size_t states) {
    CHECK(ss::name_of(ss::parse_precision(name)) == name);
    return ss::parameter_bytes::of(ss::parse_precision(name), states).total();
  };
  CHECK(total("fp32", 2) == 16);
  CHECK(total("bf16", 2) == 16);
  CHECK(total("fp16", 1) == 12);
  CHECK(total("split", 2) == 14);
  CHECK(total("pure-bf16", 2) == 8);
  CHECK(total("compact", 2) == 7.25);
  CHECK(total("compact", 1) == 7);
  CHECK_THAT(refusal([] { static_cast<void>(ss::parse_precision("fp8")); }),
             contains("'fp8'; use fp32, bf16, fp16, split, pure-bf16 or compact"));
}

}  // namespace
}  // namespace test
