// Runs the snippets of docs/cuda.md on the stand-ins for CUDA and NCCL.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <future>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/cuda.cuh>
#include <shardstep/nccl.cuh>

#include "cuda/on_stand_in.hpp"
#include "docs/reference.hpp"
#include "support/catch.hpp"

namespace ss = shardstep;

namespace docs {
namespace {

constexpr std::size_t gpu_size = 1000;

template <class T>
void upload(cudaStream_t stream, const std::vector<T>& from, std::span<T> to) {
  test::copy_now(stream, to.data(), from.data(), to.size_bytes());
}

std::vector<float> downloaded(cudaStream_t stream, std::span<const float> from) {
  std::vector<float> values(from.size());
  test::copy_now(stream, values.data(), from.data(), from.size_bytes());
  return values;
}

void check_gpu_steps() {
  const test::stream stream;
  const ss::adamw rule{.lr = 0.1, .weight_decay = 0.5};
  const std::int64_t t = 1;
  ss::buffer<float> memory(ss::cuda{.stream = stream}, 4 * gpu_size);
  const auto w = memory.span().subspan(0, gpu_size);
  const auto g = memory.span().subspan(gpu_size, gpu_size);
  const auto m = memory.span().subspan(2 * gpu_size, gpu_size);
  const auto v = memory.span().subspan(3 * gpu_size, gpu_size);
  upload(stream, initial_weights<float>(gpu_size), w);
  upload(stream, gradients_at<float>(gpu_size, 1), g);
  ss::tensor_list<ss::adamw> tensors;
  tensors.add(w, g, m, v);
  const auto launch_backward = [&](cudaStream_t queue, const float* loss_scale) {
    test::require(stand_in::launch_kernel(queue, [=] {
      for (std::size_t i = 0; i < g.size(); ++i) {
        g[i] = *loss_scale * gradient_at(i, 2);
      }
    }));
  };
  adamw_reference expected(gpu_size);

  const ss::cuda device{.stream = stream};  // on the calling thread's current GPU
  ss::step(device, rule, {.step = t}, w, g, m, v);

  expected.step(t, 1, 1, 0.1, 0.5);
  check_close(downloaded(stream, w), expected.w, fp32_error);

  const ss::cuda_tensor_list resident(device, tensors);  // copies a tensor_list's table, once
  ss::step(device, rule, {.step = t}, resident);         // one launch, however long the list

  expected.step(t, 1, 1, 0.1, 0.5);
  check_close(downloaded(stream, w), expected.w, fp32_error);

  ss::cuda_step_state state(device, {.max_grad_norm = 1.0, .loss_scale = ss::loss_scaling{}});

  launch_backward(stream, state.loss_scale());  // a const float* in device memory
  ss::step(device, rule, state, resident);      // three launches; fit for a CUDA graph

  const ss::step_report report = state.report(device);  // waits; call it when you want to know

  const double norm = norm_of_gradient(gpu_size, 2);
  CHECK(report.step == 1);
  CHECK(report.loss_scale == 65536);
  CHECK_THAT(report.grad_norm, test::WithinRel(norm, 1e-6));
  expected.step(1, 2, 1 / norm, 0.1, 0.5);
  check_close(downloaded(stream, w), expected.w, fp32_error);
}

struct gpu_rank_result {
  std::vector<float> weights;
  std::vector<float> momentum;
  ss::memory_plan memory;
};

/// One step on one of 2 ranks. Rank r has r + 1 times the usual gradient.
gpu_rank_result step_over_nccl(ncclComm_t nccl_comm) {
  const test::stream stream;
  const ss::adamw rule{.lr = 0.1, .weight_decay = 0.5};
  ss::layout layout;
  const ss::unit_id unit = layout.add_unit("only", {{.name = "w", .shape = {gpu_size}}});

  const ss::zero_options options{.offload = {.states = ss::tier::host}};

  ss::nccl_communicator ranks(nccl_comm);  // <shardstep/nccl.cuh>
  ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>, ss::cuda> optimizer(
      layout, rule, ranks, options, ss::cuda{.stream = stream});

  optimizer.initialize([](ss::tensor_id /*tensor*/, std::size_t first, std::span<float> values) {
    std::ranges::generate(values, [&] { return initial_weight(first++); });
  });
  std::vector<ss::bf16> mine = gradients_at<ss::bf16>(gpu_size, 1);
  for (ss::bf16& value : mine) {
    value = ss::bf16(static_cast<float>(value) * static_cast<float>(ranks.rank() + 1));
  }
  auto gradients = optimizer.gradients(unit);
  upload(stream, mine, gradients["w"]);
  optimizer.reduce(std::move(gradients));
  optimizer.step();

  gpu_rank_result result{std::vector<float>(gpu_size), std::vector<float>(gpu_size),
                         optimizer.memory()};
  optimizer.read(layout.find_tensor("w"), 0, result.weights);
  optimizer.read_state(0, layout.find_tensor("w"), 0, result.momentum);
  return result;
}

void check_nccl_step() {
  ncclUniqueId id;
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  const auto run_rank = [&](int rank) {
    test::require(cudaSetDevice(rank));
    ncclComm_t comm = nullptr;
    ncclCommInitRank(&comm, 2, id, rank);
    gpu_rank_result result = step_over_nccl(comm);
    ncclCommDestroy(comm);
    return result;
  };
  std::array ranks{std::async(std::launch::async, run_rank, 0),
                   std::async(std::launch::async, run_rank, 1)};

  adamw_reference expected(gpu_size);
  expected.step(1, 1, 1.5, 0.1, 0.5);
  for (auto& rank : ranks) {
    const gpu_rank_result result = rank.get();
    check_close(result.weights, expected.w, fp32_error);
    check_close(result.momentum, expected.m, fp32_error);
    CHECK(result.memory.device.states == 0);
    CHECK(result.memory.pinned.states >= 12 * gpu_size / 2);
  }
}

}  // namespace

TEST_CASE("cuda.md: steps on spans, on a list and with the state on the device") {
  test::on_gpu(check_gpu_steps);
}

TEST_CASE("cuda.md: ZeRO over NCCL, with the states on the host") { test::on_gpu(check_nccl_step); }

}  // namespace docs
