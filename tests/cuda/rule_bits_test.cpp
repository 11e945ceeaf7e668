// SGD, LAMB, sparse rows and the moving average on the stand-in, against the CPU's bits.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include <shardstep/cuda/tensor_list.cuh>
#include <shardstep/steps.hpp>

#include "cuda/on_stand_in.hpp"
#include "support/catch.hpp"
#include "support/packed_tensor.hpp"
#include "support/refusal.hpp"

namespace rule_bits {
namespace {

namespace ss = shardstep;

constexpr ss::lamb layerwise{.lr = 0.1, .weight_decay = 0.2};

/// A copy of an array in device memory.
template <class T>
struct uploaded {
  uploaded(cudaStream_t stream, std::span<T> elements) : queue(stream), host(elements) {
    test::copy_now(queue, memory.get(), host.data(), host.size_bytes());
  }

  [[nodiscard]] std::span<T> span() const {
    return {reinterpret_cast<T*>(memory.get()), host.size()};
  }
  void download() const { test::copy_now(queue, host.data(), memory.get(), host.size_bytes()); }

  cudaStream_t queue;
  std::span<T> host;
  test::device_bytes memory = test::allocate_on_device(host.size_bytes());
};

/// Calls `on_cpu(step, buffers...)` on the tensor, and `on_gpu(step, buffers...)` on a copy.
template <class Tensor, class OnCpu, class OnGpu>
void check_two_steps(cudaStream_t queue, Tensor tensor, OnCpu on_cpu, OnGpu on_gpu) {
  Tensor copy = tensor;
  const uploaded bytes(queue, copy.bytes());
  for (const std::int64_t t : {1, 2}) {
    const ss::step_context context{.step = t, .grad_scale = 0.3, .seed = 5, .tensor_id = 2};
    tensor.with_buffers([&](auto... buffers) { on_cpu(context, buffers...); });
    copy.with_buffers([&](auto... buffers) { on_gpu(context, buffers...); }, bytes.span().data());
  }
  REQUIRE_FALSE(copy.has_bits_of(tensor));
  bytes.download();
  CHECK(copy.has_bits_of(tensor));
}

template <class Precision, class Rule>
void check_dense(const Rule& rule) {
  test::on_gpu_every_way([&] {
    const test::stream queue;
    for (const std::size_t shift : {0U, 1U}) {
      CAPTURE(Rule::name, shift);
      test::packed_tensor<Precision, Rule::state_count> tensor(1, 1301, shift);
      tensor.draw_gradient(2);
      check_two_steps(
          queue, tensor, [&](auto... all) { ss::step(ss::cpu<>{}, rule, all...); },
          [&](auto... all) { ss::step(ss::cuda{queue}, rule, all...); });
    }
  });
}

template <class Precision, class Rule>
void check_sparse(const Rule& rule, std::size_t width, bool rows_on_gpu) {
  CAPTURE(Rule::name, width, rows_on_gpu);
  std::vector<std::int64_t> rows(70);
  std::mt19937 random(1);
  std::ranges::generate(rows, [&] { return static_cast<std::int64_t>(random() % 60); });
  auto values = test::random_elements<typename Precision::gradient>(2, rows.size() * width);
  test::on_gpu_every_way([&] {
    const test::stream queue;
    const uploaded gpu_rows(queue, std::span{rows});
    const uploaded gpu_values(queue, std::span{values});
    const auto stepper = [&](auto device, auto gradient) {
      return [=](ss::step_context context, auto weights, auto /*dense*/, auto... states) {
        ss::step(device, rule, context, weights, gradient, states...);
      };
    };
    check_two_steps(
        queue, test::packed_tensor<Precision, Rule::state_count>(1, 60 * width),
        stepper(ss::cpu<>{}, ss::sparse_gradient{std::span{rows}, std::span{values}, width}),
        stepper(ss::cuda{queue},
                ss::sparse_gradient{rows_on_gpu ? gpu_rows.span() : std::span{rows},
                                    gpu_values.span(), width}));
  });
}

}  // namespace

TEST_CASE("SGD and LAMB give the CPU's bits") {
  check_dense<ss::precision::mixed_fp16>(ss::sgd{.lr = 0.1, .weight_decay = 0.2});
  check_dense<ss::precision::pure_bf16>(ss::momentum_sgd{.lr = 0.1, .dampening = 0.2});
  check_dense<ss::precision::fp32>(layerwise);
  check_dense<ss::precision::compact>(layerwise);
}

TEST_CASE("LAMB on a cuda_tensor_list gives the CPU's bits, step after step") {
  using tensor = test::packed_tensor<ss::precision::mixed_bf16, 2>;
  test::on_gpu_every_way([] {
    const test::stream queue;
    std::vector<tensor> tensors;
    for (const std::uint32_t size : {700U, 0U, 1U, 256U}) {
      tensors.emplace_back(size, size).draw_gradient(size + 1);
    }
    std::vector<tensor> copies = tensors;
    std::vector<uploaded<std::byte>> bytes;
    ss::tensor_list<ss::lamb, ss::precision::mixed_bf16> on_cpu;
    ss::tensor_list<ss::lamb, ss::precision::mixed_bf16> on_gpu;
    for (std::size_t k = 0; k < tensors.size(); ++k) {
      const ss::tensor_factors factors{1.0 + static_cast<double>(k), static_cast<double>(k)};
      tensors[k].with_buffers([&](auto... buffers) { on_cpu.add(factors, buffers...); });
      copies[k].with_buffers([&](auto... buffers) { on_gpu.add(factors, buffers...); },
                             bytes.emplace_back(queue, copies[k].bytes()).span().data());
    }
    const ss::cuda device{queue};
    const ss::cuda_tensor_list resident(device, on_gpu);
    for (const std::int64_t t : {1, 2, 3}) {
      ss::step(ss::cpu<>{}, layerwise, {.step = t}, on_cpu);
      ss::step(device, layerwise, {.step = t}, resident);
    }
    for (std::size_t k = 0; k < tensors.size(); ++k) {
      bytes[k].download();
      CHECK(copies[k].has_bits_of(tensors[k]));
    }
  });
}

TEST_CASE("sparse steps give the CPU's bits, with the list of rows in either memory") {
  check_sparse<ss::precision::fp32>(ss::adagrad{}, 64, false);
  check_sparse<ss::precision::fp32>(ss::adagrad{}, 301, true);
  check_sparse<ss::precision::compact>(ss::sparse_adam{}, 288, true);
}

TEST_CASE("a sparse step refuses host buffers and bad rows, and works without memory pools") {
  test::on_stand_in({.has_memory_pools = false}, [] {
    const test::stream queue;
    std::vector<float> host(4, -1.0F);
    std::vector<float> squares(4, 3.0F);
    std::vector<float> result(4, 1.0F);
    const uploaded w(queue, std::span{result});
    const uploaded s(queue, std::span{squares});
    const uploaded g(queue, std::span{host});
    const auto step = [&](int row, std::span<float> weights, std::span<float> values) {
      return test::refusal([&] {
        ss::step(ss::cuda{queue}, ss::adagrad{.lr = 1}, {.step = 1}, weights,
                 ss::sparse_gradient{std::span{&row, 1}, values.first(2), 2}, s.span());
      });
    };
    CHECK_THAT(step(0, host, g.span()), test::contains("ordinary host memory"));
    CHECK_THAT(step(0, w.span(), host), test::contains("ordinary host memory"));
    CHECK_THAT(step(2, w.span(), g.span()), test::contains("lists row 2"));
    CHECK_THAT(step(1, w.span(), g.span()), test::contains("nothing was thrown"));
    w.download();
    CHECK(result == std::vector{1.0F, 1.0F, 1.5F, 1.5F});
  });
}

TEST_CASE("the moving average gives the CPU's bits") {
  using storage = ss::split_weights<std::int8_t>;
  const auto averager = []<class Device>(Device device) {
    return [=](ss::step_context /*context*/, auto w, auto /*gradient*/, std::span<float> ema) {
      ss::detail::backend<Device>::template update_ema<storage>(
          device, {ss::detail::weight_access<storage>::of(w), ema.data(), 0.1F}, ema.size());
    };
  };
  test::on_gpu_every_way([&] {
    const test::stream queue;
    for (const std::size_t shift : {0U, 1U}) {
      check_two_steps(queue,
                      test::packed_tensor<ss::precision::policy<storage, float>, 1>(1, 5001, shift),
                      averager(ss::cpu<>{}), averager(ss::cuda{queue}));
    }
  });
}

}  // namespace rule_bits
