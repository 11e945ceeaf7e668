#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/steps.hpp>

#include "support/catch.hpp"
#include "support/isas.hpp"
#include "support/packed_tensor.hpp"
#include "support/refusal.hpp"

namespace sparse {
namespace {

namespace ss = shardstep;

template <class T>
std::span<T> row_of(std::span<T> array, std::size_t row, std::size_t width) {
  const std::size_t length = std::same_as<T, ss::moment_block> ? width / 32 : width;
  return array.subspan(row * length, length);
}
template <class Half>
auto row_of(ss::master_weights<Half> w, std::size_t row, std::size_t width) {
  return ss::master_weights{row_of(w.working, row, width), row_of(w.master, row, width)};
}
template <class Remainder>
auto row_of(ss::split_weights<Remainder> w, std::size_t row, std::size_t width) {
  return ss::split_weights{row_of(w.working, row, width), row_of(w.remainder, row, width)};
}

/// What a sparse step is defined to do: a dense step of each listed row, from its summed values.
template <class Rule, class Tensor, class Gradient>
void step_row_by_row(const Rule& rule, ss::step_context context, Tensor& tensor,
                     const Gradient& gradient) {
  const std::size_t width = gradient.width;
  std::map<std::size_t, std::vector<float>> sums;
  for (std::size_t i = 0; i < gradient.values.size(); ++i) {
    std::vector<float>& sum = sums[gradient.rows[i / width]];
    sum.resize(width);
    sum[i % width] += static_cast<float>(gradient.values[i]);
  }
  for (const auto& listed : sums) {
    const std::size_t row = listed.first;
    context.first_index = row * width;
    tensor.with_buffers([&](auto weights, auto /*dense*/, auto... states) {
      ss::step(ss::cpu<>{.force_isa = ss::isa_id::scalar}, rule, context,
               row_of(weights, row, width), std::span{listed.second},
               row_of(states, row, width)...);
    });
  }
}

/// Two steps that each list enough elements for three threads. A third of the list is one row, so
/// that its run crosses from one thread's share into another's.
template <class Precision, class Rule>
void check_rows(const Rule& rule, std::size_t row_count, std::size_t width) {
  CAPTURE(Rule::name, row_count, width);
  test::packed_tensor<Precision, Rule::state_count> tensor(1, row_count * width, 1);
  for (std::uint32_t t = 1; t <= 2; ++t) {
    std::mt19937 random(t);
    std::vector<std::size_t> rows((100'000 / width) + 1);
    std::ranges::generate(rows,
                          [&] { return random() % 3 == 0 ? row_count / 3 : random() % row_count; });
    const auto values = test::random_elements<typename Precision::gradient>(t, rows.size() * width);
    const ss::sparse_gradient gradient{std::span{rows}, std::span{values}, width};
    const ss::step_context context{.step = t, .grad_scale = 0.3, .seed = 5, .tensor_id = 2};

    const auto before = tensor;
    if constexpr (std::same_as<Rule, ss::sparse_adam>) {
      step_row_by_row(rule.as_adam(t), context, tensor, gradient);
    } else {
      step_row_by_row(rule, context, tensor, gradient);
    }
    REQUIRE_FALSE(tensor.has_bits_of(before));
    for (const ss::cpu<>& device : test::every_isa(t == 1 ? 1 : 3)) {
      CAPTURE(test::name_of(device), t);
      auto other = before;
      other.with_buffers([&](auto weights, auto /*dense*/, auto... states) {
        ss::step(device, rule, context, weights, gradient, states...);
      });
      REQUIRE(other.has_bits_of(tensor));
    }
  }
}

/// A matrix of 4 rows of 3 for Adagrad, whose first step moves a listed weight by `lr`.
struct embedding {
  std::vector<float> w = std::vector<float>(12);
  std::vector<float> s = std::vector<float>(12);
  std::vector<float> values = std::vector<float>(6, 1.0F);

  template <class Index>
  void step(const std::vector<Index>& rows, ss::adagrad rule = {.lr = 1}, std::size_t width = 3) {
    ss::step(ss::cpu<>{}, rule, {.step = 1}, std::span{w},
             ss::sparse_gradient{std::span{rows}, std::span{values}, width}, std::span{s});
  }
};

}  // namespace

TEST_CASE("a sparse step is a dense step of each listed row, on any ISA and threads") {
  check_rows<ss::precision::fp32>(ss::adagrad{}, 3000, 1);
  check_rows<ss::precision::fp32>(ss::adagrad{}, 3000, 64);
  check_rows<ss::precision::fp32>(ss::sparse_adam{}, 40, 2500);
  check_rows<ss::precision::mixed_bf16>(ss::sparse_adam{}, 2000, 45);
  check_rows<ss::precision::mixed_fp16>(ss::sgd{}, 2000, 45);
  check_rows<ss::precision::split>(ss::adagrad{}, 2000, 45);
  check_rows<ss::precision::pure_bf16>(ss::adagrad{}, 60, 1101);
  check_rows<ss::precision::compact>(ss::sparse_adam{}, 60, 1120);
}

TEST_CASE("a repeated row's values are added from first to last, in fp32") {
  const std::vector rows{0, 0, 0, 1, 1, 1};
  const std::vector values{0x1p24F, 1.0F, -0x1p24F, 0x1p24F, -0x1p24F, 1.0F};
  std::vector<float> w(2);
  ss::step(ss::cpu<>{}, ss::sgd{.lr = 1}, {.step = 1}, std::span{w},
           ss::sparse_gradient{std::span{rows}, std::span{values}, 1});
  CHECK(w == std::vector{0.0F, -1.0F});
}

TEMPLATE_TEST_CASE("rows may be of any integer type", "", std::int8_t, std::uint16_t, int,
                   std::int64_t, unsigned long long) {
  embedding matrix;
  matrix.step(std::vector<TestType>{3, 1});
  CHECK(matrix.w == std::vector<float>{0, 0, 0, -1, -1, -1, 0, 0, 0, -1, -1, -1});
  for (const TestType row :
       {TestType{4}, static_cast<TestType>(-1), std::numeric_limits<TestType>::max()}) {
    CHECK_THAT(
        test::refusal([&] { matrix.step(std::vector<TestType>{0, row}); }),
        test::contains("row " + std::to_string(row) + " at place 1, but the weights have 4"));
  }
  CHECK(matrix.w[0] == 0);
}

TEST_CASE("a bad sparse step is refused by name, and changes nothing") {
  using test::contains;
  embedding matrix;
  const std::vector rows{0, 2};
  const auto refusal = [&](const auto& rule, auto gradient, auto... states) {
    return test::refusal([&] {
      ss::step(ss::cpu<>{}, rule, {.step = 1}, std::span{matrix.w}, gradient, states...);
    });
  };
  const std::span s{matrix.s};
  const ss::sparse_gradient good{std::span{rows}, std::span{matrix.values}, 3};
  const auto with_width = [&](std::size_t width) {
    return ss::sparse_gradient{good.rows, good.values, width};
  };
  const ss::adagrad rule;

  CHECK_THAT(refusal(rule, with_width(0), s), contains("width is 0"));
  CHECK_THAT(refusal(rule, with_width(5), s), contains("width is 5, but there are 12 weights"));
  CHECK_THAT(refusal(rule, with_width(2), s), contains("lists 2 rows of 2 but has 6 values"));
  CHECK_THAT(refusal(rule, good, s.first(6)), contains("but 6 in the first state"));
  CHECK_THAT(refusal(rule, good, std::span{matrix.w}), contains("the first state overlap"));
  CHECK_THAT(refusal(rule, ss::sparse_gradient{good.rows, s.last(6), 3}, s),
             contains("the first state and the gradient overlap"));
  const std::span inside{reinterpret_cast<const unsigned char*>(s.data()), 2};
  CHECK_THAT(refusal(rule, ss::sparse_gradient{inside, good.values, 3}, s),
             contains("the first state and the list of rows overlap"));
  CHECK_THAT(refusal(ss::adagrad{.lr = -1}, good, s), contains("adagrad has lr = -1"));
  CHECK_THAT(refusal(ss::adagrad{.weight_decay = 0.5}, good, s), contains("weight_decay = 0.5"));
  CHECK_THAT(refusal(ss::sgd{.weight_decay = 0.5}, good), contains("sgd has weight_decay = 0.5"));
  std::vector<float> v(12);
  CHECK_THAT(refusal(ss::sparse_adam{.beta2 = 1}, good, s, std::span{v}),
             contains("sparse_adam has beta2 = 1"));
  CHECK(matrix.w == embedding{}.w);
  CHECK(matrix.s == embedding{}.s);

  test::packed_tensor<ss::precision::compact, 2> compact(1, 12);
  compact.with_buffers([&](auto weights, auto /*dense*/, auto blocks) {
    CHECK_THAT(test::refusal([&] {
                 ss::step(ss::cpu<>{}, ss::sparse_adam{}, {.step = 1}, weights, good, blocks);
               }),
               contains("rows of 3 would share moment blocks"));
  });
}

}  // namespace sparse
