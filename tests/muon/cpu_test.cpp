// Muon on the CPU: its bits, its refusals, and the snippets of docs/muon.md.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "muon/compiled.hpp"
#include "muon/reference.hpp"
#include "muon/step_on.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/refusal.hpp"

namespace ss = shardstep;

void test::step_muon(muon_run& run) {
  step_on(ss::cpu<>{}, run, [](void* to, const void* from, std::size_t bytes) {
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  });
}

namespace {

using floats = std::vector<float>;

TEST_CASE("muon's bits depend neither on threads, nor on addresses, nor on earlier calls") {
  const ss::muon rule{.products =
                          GENERATE(ss::matrix_products::fastest, ss::matrix_products::fp32)};
  const auto [rows, columns, form] = GENERATE(table<std::size_t, std::size_t, ss::matrix_form>(
      {{270, 135, {}}, {135, 301, {.inputs_first = true, .splits = {260, 40, 1}}}}));
  const floats u = test::random_floats(1, rows * columns);
  ss::detail::orthogonalizer<ss::cpu<>> orthogonalize(ss::cpu<>{});

  floats first;
  for (const int threads : {1, 2, 3, 7}) {
    const auto offset = static_cast<std::size_t>(threads);
    floats moved(offset);
    moved.insert(moved.end(), u.begin(), u.end());
    std::vector workspace((64 * offset) + ss::detail::orthogonalizer_bytes(rows, columns),
                          std::byte{0xff});
    orthogonalize.move_to({threads});
    orthogonalize(rule, &moved[offset], rows, columns, form,
                  std::span{workspace}.subspan(64 * offset));
    moved.erase(moved.begin(), moved.begin() + threads);
    first = first.empty() ? moved : first;
    CHECK((moved == first));
  }
  CHECK((first != u));
}

#if defined(_OPENMP)
TEST_CASE("muon neither follows nor changes the thread counts of OpenMP and Eigen") {
  const ss::muon rule{.products =
                          GENERATE(ss::matrix_products::fastest, ss::matrix_products::fp32)};
  const auto with_threads = [&](int threads) {
    const int before = omp_get_max_threads();
    omp_set_num_threads(threads);
    Eigen::setNbThreads(threads);
    const floats gradient = test::random_floats(1, std::size_t{40} * 3000);
    test::muon_run run{rule, {40, 3000}, {}, gradient, gradient};
    test::step_muon(run);
    CHECK(omp_get_max_threads() == threads);
    CHECK(Eigen::nbThreads() == threads);
    omp_set_num_threads(before);
    Eigen::setNbThreads(0);
    return run.weights;
  };
  CHECK((with_threads(1) == with_threads(5)));
}
#endif

TEST_CASE("muon refuses bad arguments by name, and changes nothing") {
  const ss::cpu<> device;
  ss::muon_scratch scratch(device, {{2, 3}, {3, 4}});
  const floats before = test::random_floats(1, 4096);
  floats w = before;
  floats m = before;
  const auto refusal = [&](std::size_t size, const ss::tensor_shape& shape,
                           const ss::matrix_form& form = {}, const ss::muon& rule = {},
                           ss::step_context context = {.step = 1}) {
    return test::refusal([&] {
      ss::step(device, rule, context, std::span{w}.first(size), std::span{before}.first(size),
               std::span{m}.first(size), scratch, shape, form);
    });
  };
  using test::contains;
  CHECK_THAT(refusal(12, {12}), contains("muon needs a matrix, but the tensor has the shape [12]"));
  CHECK_THAT(refusal(12, {2, 3}), contains("[2, 3] has 6 elements, but the buffers 12"));
  CHECK_THAT(refusal(12, {3, 4}, {.splits = {2, 2}}), contains("has 3 outputs, but the splits"));
  CHECK_THAT(refusal(4096, {64, 64}), contains("add it to the shapes of the muon_scratch"));
  CHECK_THAT(refusal(12, {3, 4}, {}, {.lr = -1}), contains("muon has lr = -1"));
  CHECK_THAT(refusal(12, {3, 4}, {}, {.iterations = 0}), contains("iterations = 0"));
  CHECK_THAT(refusal(12, {3, 4}, {}, {}, {.step = 0}), contains("steps count from 1"));
  CHECK_THAT(test::refusal([&] {
               ss::step(device, ss::muon{}, {.step = 1}, std::span{w}.first(12),
                        std::span{before}.first(12), std::span{w}.subspan(6, 12), scratch,
                        std::vector<std::size_t>{2, 2, 3});
             }),
             contains("overlap"));
  CHECK_THAT(test::refusal([&] { const ss::muon_scratch vector(device, {{768}}); }),
             contains("muon needs a matrix"));
  CHECK((w == before));
  CHECK((m == before));
}

TEST_CASE("the snippets of the manual's page on muon") {
  constexpr std::size_t width = 8;
  const ss::cpu<> device;
  const std::int64_t t = 1;
  const floats g = test::random_floats(1, 4 * width * width);
  const floats qkv_g(g.begin(), g.begin() + (3 * width * width));
  floats w(g.size());
  floats m(g.size());
  floats qkv_w(qkv_g.size());
  floats qkv_m(qkv_g.size());

  const ss::muon rule{.lr = 0.02};
  ss::muon_scratch scratch(device, {{4 * width, width}, {width, 3 * width}});

  ss::step(device, rule, {.step = t}, std::span{w}, std::span{g}, std::span{m}, scratch,
           {4 * width, width});

  // Queries, keys and values in one matrix, stored as [inputs, outputs].
  ss::step(device, rule, {.step = t}, std::span{qkv_w}, std::span{qkv_g}, std::span{qkv_m}, scratch,
           {width, 3 * width}, {.inputs_first = true, .splits = {width, width, width}});

  floats keys;
  for (std::size_t k = 0; k < width * width; ++k) {
    keys.push_back(qkv_g[(k / width * 3 * width) + width + (k % width)]);
  }
  CHECK_THAT(w[5], test::WithinAbs(-0.04 * test::plain_newton_schulz(g, 4 * width)[5], 3e-4));
  CHECK_THAT(qkv_w[width],
             test::WithinAbs(-0.02 * test::plain_newton_schulz(keys, width)[0], 3e-4));
}

}  // namespace
