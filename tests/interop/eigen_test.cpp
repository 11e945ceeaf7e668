#include <cmath>
#include <cstddef>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include <shardstep/interop/eigen.hpp>
#include <shardstep/steps.hpp>

#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/refusal.hpp"

namespace {

namespace ss = shardstep;

using by_columns = Eigen::MatrixXf;
using by_rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

constexpr ss::cpu<> device;
constexpr ss::adagrad rule{.lr = 0.5, .eps = 0.25};

by_columns random_matrix(unsigned seed, Eigen::Index rows, Eigen::Index columns) {
  const auto values = test::random_floats(seed, static_cast<std::size_t>(rows * columns));
  return by_columns::Map(values.data(), rows, columns);
}

/// How many weights are not where Adagrad's first step takes them, going by row and column.
template <class After, class Before, class Gradient>
int wrong_weights(const After& after, const Before& before, const Gradient& gradient) {
  int wrong = 0;
  for (Eigen::Index i = 0; i < before.rows(); ++i) {
    for (Eigen::Index j = 0; j < before.cols(); ++j) {
      const auto g = static_cast<float>(gradient(i, j));
      const float expected = before(i, j) - 0.5F * g / (std::abs(g) + 0.25F);
      wrong += std::abs(after(i, j) - expected) < 1e-6F ? 0 : 1;
    }
  }
  return wrong;
}

template <class Half>
void check_half_precision() {
  const by_columns before = random_matrix(1, 7, 5);
  const Eigen::MatrixX<Half> g = random_matrix(2, 7, 5).cast<Half>();
  by_columns master = before;
  by_columns s = by_columns::Zero(7, 5);
  Eigen::MatrixX<Half> w(7, 5);
  const auto [w16, w32, g16, s32] = ss::spans_of(w, master, g, s);
  using stored = typename ss::stored_as<Half>::type;
  ss::tensor_list<ss::adagrad, ss::precision::policy<ss::master_weights<stored>, stored>> list;
  list.add(ss::master_weights{w16, w32}, g16, s32);
  ss::step(device, rule, {.step = 1}, list);
  CHECK(wrong_weights(master, before, g) == 0);
  for (Eigen::Index i = 0; i < w.size(); ++i) {
    CHECK(static_cast<float>(w(i)) == static_cast<float>(Half(master(i))));
  }

  master = before;
  s.setZero();
  ss::step(device, rule, {.step = 1}, master, g, s);
  CHECK(wrong_weights(master, before, g) == 0);

  std::vector<stored> ours{stored(1.5F), stored(-3.0F)};
  ss::as_matrix(std::span{ours}, {1, 2})(0, 1) = Half(0.375F);
  CHECK(static_cast<float>(ss::as_vector(std::span{ours})(0)) == 1.5F);
  CHECK(static_cast<float>(ours[1]) == 0.375F);
}

}  // namespace

TEST_CASE("a step takes matrices, arrays, maps and contiguous blocks, in place") {
  const by_columns before = random_matrix(1, 7, 5);
  const by_columns g = random_matrix(2, 7, 5);
  by_columns s = by_columns::Zero(7, 5);
  by_columns w = before;
  SECTION("a fixed-size array, a map and a temporary gradient") {
    Eigen::Array<float, 7, 5> state = Eigen::Array<float, 7, 5>::Zero();
    ss::step(device, rule, {.step = 1}, by_columns::Map(w.data(), 7, 5), by_columns(g), state);
  }
  SECTION("row-major ones, and transposes of column-major ones") {
    const by_rows transposed = g.transpose();
    ss::step(device, rule, {.step = 1}, w.transpose(), transposed, s.transpose());
  }
  SECTION("columns, one of them with a row vector as its gradient") {
    ss::step(device, rule, {.step = 1}, w.leftCols(4), g.leftCols(4), s.leftCols(4));
    const by_rows last = g.col(4).transpose();
    Eigen::Ref<Eigen::VectorXf> column = w.col(4);
    ss::step(device, rule, {.step = 1}, column, last, s.col(4));
  }
  CHECK(wrong_weights(w, before, g) == 0);
  CHECK_THAT(ss::grad_norm(device, g), test::WithinRel(double{g.norm()}, 1e-6));
}

TEST_CASE("Eigen's 16-bit types have the bits of ours") {
  check_half_precision<Eigen::bfloat16>();
  check_half_precision<Eigen::half>();
}

TEST_CASE("a strided map is taken exactly if its elements are adjacent") {
  using strides = Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>;
  std::vector<float> memory(64);
  for (int code = 0; code < 4 * 4 * 4 * 4; ++code) {
    const int rows = code % 4;
    const int columns = code / 4 % 4;
    const int inner = 1 + code / 16 % 4;
    const int outer = 1 + code / 64;
    const Eigen::Map<by_columns, 0, strides> map(memory.data(), rows, columns, {outer, inner});
    bool by_column = true;
    bool by_row = true;
    for (int k = 0; k < rows * columns; ++k) {
      by_column = by_column && &map.coeffRef(k % rows, k / rows) == memory.data() + k;
      by_row = by_row && &map.coeffRef(k / columns, k % columns) == memory.data() + k;
    }
    CAPTURE(rows, columns, inner, outer);
    const std::string refusal = test::refusal([&] { std::ignore = ss::spans_of(map); });
    REQUIRE_THAT(refusal, test::contains(by_column || by_row ? "nothing" : "is not contiguous"));
  }
}

TEST_CASE("what would pair the wrong elements is refused, with nothing changed") {
  const by_columns before = random_matrix(1, 4, 4);
  const by_columns g = random_matrix(2, 4, 4);
  by_columns w = before;
  by_columns s = by_columns::Zero(4, 4);
  const auto refusal = [&](auto&& weights, const auto& gradient, auto&& state) {
    return test::refusal([&] { ss::step(device, rule, {.step = 1}, weights, gradient, state); });
  };
  CHECK_THAT(refusal(w, by_rows(g), s),
             test::contains("argument 2 is row-major but argument 1 is column-major"));
  CHECK_THAT(refusal(w, g, s.transpose()), test::contains("argument 3 is row-major"));
  CHECK_THAT(refusal(w, by_columns::Map(g.data(), 2, 8), s),
             test::contains("argument 2 is 2 x 8 but argument 1 is 4 x 4"));
  CHECK_THAT(refusal(w.leftCols(1), g.leftCols(1), by_columns::Map(s.data(), 3, 1)),
             test::contains("argument 3 is 3 x 1"));
  CHECK_THAT(refusal(w.topRows(2), g.topRows(2), s.topRows(2)),
             test::contains("argument 1 is not contiguous: it is 2 x 4 with strides 1 and 4"));
  CHECK_THAT(refusal(w.col(0), g.row(0), s.col(0)), test::contains("argument 2 is not contiguous"));
  CHECK_THAT(refusal(w.col(0), g.diagonal(), s.col(0)), test::contains("2 is not contiguous"));
  CHECK_THAT(refusal(w, g, w), test::contains("overlap"));
  CHECK(std::vector(w.data(), w.data() + 16) == std::vector(before.data(), before.data() + 16));
}

TEST_CASE("a span maps as a row-major matrix of its shape, and no other") {
  std::vector<float> values{0, 1, 2, 3, 4, 5};
  const std::span<const float> read_only{values};
  ss::as_matrix(std::span{values}, {2, 3})(1, 0) = 30;
  CHECK(values == std::vector<float>{0, 1, 2, 30, 4, 5});
  CHECK(ss::as_matrix(read_only, {3, 2})(2, 0) == 4);
  CHECK(ss::as_vector(read_only).data() == values.data());
  static_assert(std::is_same_v<decltype(ss::as_matrix(read_only, {})), Eigen::Map<const by_rows>>);

  const auto refusal = [&](const ss::tensor_shape& shape) {
    return test::refusal([&] { std::ignore = ss::as_matrix(read_only, shape); });
  };
  CHECK_THAT(refusal({2, 4}), test::contains("[2, 4] has 8 elements but the span has 6"));
  CHECK_THAT(refusal({1, 2, 3}), test::contains("[1, 2, 3] is not a matrix's"));
}

TEST_CASE("a strided vector is refused however it is reshaped") {
  by_columns m = random_matrix(1, 4, 4);
  const auto refused = [](auto&& view) { return test::refusal([&] { (void)ss::spans_of(view); }); };
  CHECK_THAT(refused(m.diagonal().reshaped(1, 4)), test::contains("not contiguous"));
  CHECK_THAT(refused(m.diagonal().reshaped(2, 2)), test::contains("not contiguous"));
  CHECK_THAT(refused(m.diagonal().reshaped(1, 4).transpose()), test::contains("not contiguous"));
  CHECK_THAT(refused(m.diagonal().reshaped(1, 4).leftCols(3)), test::contains("not contiguous"));
  CHECK(std::get<0>(ss::spans_of(m.col(1).reshaped(1, 4))).data() == &m(0, 1));
  CHECK(std::get<0>(ss::spans_of(m.reshaped(2, 8))).size() == 16);
}

TEST_CASE("SGD and LAMB step Eigen matrices, with as many states as each has") {
  const by_columns before = random_matrix(1, 7, 5);
  const by_columns g = random_matrix(2, 7, 5);
  by_columns w = before;
  by_columns m = by_columns::Zero(7, 5);
  by_columns v = m;
  by_columns direction = g;
  SECTION("sgd") { ss::step(device, ss::sgd{.lr = 0.5}, {.step = 1}, w, g); }
  SECTION("momentum_sgd") {
    ss::step(device, ss::momentum_sgd{.lr = 0.5, .nesterov = true}, {.step = 1}, w, g, m);
    direction *= 1.9F;
  }
  SECTION("lamb") {
    ss::step(device, ss::lamb{.lr = 0.5, .eps = 0.25}, {.step = 1}, w, g, m, v);
    direction = g.array() / (g.array().abs() + 0.25F);
    direction *= before.norm() / direction.norm();
  }
  CHECK(((w - before + 0.5F * direction).array().abs() < 1e-6F).all());
}
