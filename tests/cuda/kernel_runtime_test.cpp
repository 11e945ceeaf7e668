// What the cuda device asks of the runtime, and what it does when that fails. Stand-in only.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <shardstep/cuda.cuh>

#include "cuda/calls.hpp"
#include "cuda/gate.hpp"
#include "cuda/on_stand_in.hpp"
#include "support/calls.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/mapping.hpp"
#include "support/refusal.hpp"

namespace test {
namespace {

namespace ss = shardstep;

const recipe fp32_adamw = gpu::step_recipes().front();
const recipe listed = gpu::list_recipes().front();

void step_fp32(cudaStream_t queue, std::span<float> w, std::span<const float> g, std::span<float> m,
               std::span<float> v) {
  ss::step(ss::cuda{.stream = queue}, std::get<ss::adamw>(fp32_adamw.rule), {.step = 1}, w, g, m,
           v);
}

/// The launches that `work` makes. It must not allocate, wait, poll or use the bus.
template <class Work>
std::size_t quiet_launches(Work work) {
  stand_in::reset();
  work();
  const stand_in::counters used = stand_in::count();
  CHECK(used.allocations == 0);
  CHECK(used.host_waits + used.host_polls == 0);
  CHECK(used.bytes_to_device + used.bytes_to_host == 0);
  return used.launches;
}

TEST_CASE("a step is one launch however long the list, and neither allocates nor waits") {
  on_gpu([] {
    const stream queue;
    std::vector<tensor> many(500, random_tensor(listed, 5));
    const std::vector<gpu_tensor> copies = upload(queue, many);
    const auto list = gpu::make_list(queue, listed.rule, copies);
    tensor one = random_tensor(fp32_adamw, 20'000);
    const gpu_tensor copy(queue, one);
    CHECK(quiet_launches([&] { gpu::step(queue, fp32_adamw.rule, {.step = 1}, copy); }) == 1);
    CHECK(quiet_launches([&] { list->step({.step = 1}); }) == 1);
    CHECK(quiet_launches([&] { list->step_with_state({}); }) == 3);
    CHECK(quiet_launches([&] { step_fp32(queue, {}, {}, {}, {}); }) == 0);
  });
}

TEST_CASE("a call that must wait for its result is an error in a capture") {
  on_gpu([] {
    const stream queue;
    std::vector<tensor> host{random_tensor(listed, 5)};
    const std::vector<gpu_tensor> copies = upload(queue, host);
    const auto list = gpu::make_list(queue, listed.rule, copies);
    CHECK_THAT(refusal<ss::error>([&] { capture(queue, [&] { list->report(); }); }),
               contains("cudaErrorStreamCaptureUnsupported"));
    CHECK(list->report().step == 0);
  });
}

TEST_CASE("indices pass 2^32") {
  // Only the grid's last group runs, and only the pages that it should touch can be touched.
  constexpr std::size_t head = std::size_t{1} << 32U;
  constexpr std::size_t tail = 777;
  const tensor before = random_tensor(fp32_adamw, tail);
  tensor expected = before;
  step({.threads = 1}, fp32_adamw.rule, {.step = 1}, expected);
  const auto placed = [&](mapping<float>& space, const buffer& values) {
    std::ranges::copy(values.as<float>(), space.allow(head, tail).begin());
    return space.elements();
  };
  const auto ending = [&](const mapping<float>& space) {
    return buffer(format::fp32, space.elements().last(tail));
  };

  on_stand_in({.reads_pageable_memory = true, .last_groups = 1}, [&] {
    const stream queue;
    const ss::cuda gpu{.stream = queue};
    mapping<float> w(head + tail);
    mapping<float> g(head + tail);
    mapping<float> m(head + tail);
    mapping<float> v(head + tail);
    step_fp32(queue, placed(w, before.weights), placed(g, before.gradient), placed(m, before.m),
              placed(v, before.v));
    queue.wait();
    CHECK(difference(ending(w), expected.weights) == none);
    CHECK(difference(ending(v), expected.v) == none);

    ss::convert(gpu, g.elements(), m.elements());
    queue.wait();
    CHECK(difference(ending(m), before.gradient) == none);

    // The norm's groups stride, so the last one ends on the last tile of a whole round of them.
    const std::size_t round = std::size_t{4096} * 32 * ss::block_size;
    mapping<float> zeros(head + round);
    zeros.allow(0, head + round, PROT_READ);
    const std::size_t page = mapping<float>::elements_per_page();
    zeros.allow(head + round - page, page).back() = 3.0F;
    CHECK(ss::grad_norm(gpu, zeros.elements()) == 3.0);
  });
}

TEST_CASE("host memory is refused before any launch, unless the GPU can reach it") {
  tensor host = random_tensor(fp32_adamw, 100);
  const std::array arrays{host.weights.as<float>(), host.gradient.as<float>(), host.m.as<float>(),
                          host.v.as<float>()};
  on_gpu([&] {
    const stream queue;
    const ss::cuda gpu{.stream = queue};
    const gpu_tensor copy(queue, host);
    const auto refused = [](auto call) {
      CHECK(quiet_launches([&] { CHECK_THAT(refusal(call), contains("host memory")); }) == 0);
    };
    for (std::size_t k = 0; k < arrays.size(); ++k) {
      std::array mixed{copy.weights.as<float>(), copy.gradient.as<float>(), copy.m.as<float>(),
                       copy.v.as<float>()};
      mixed.at(k) = arrays.at(k);
      refused([&] { step_fp32(queue, mixed[0], mixed[1], mixed[2], mixed[3]); });
      ss::tensor_list<ss::adamw> list;
      list.add(mixed[0], mixed[1], mixed[2], mixed[3]);
      refused([&] { const ss::cuda_tensor_list on_device(gpu, list); });
    }
    refused([&] { static_cast<void>(ss::grad_norm(gpu, arrays[1])); });
    refused([&] { ss::convert(gpu, arrays[0], copy.m.as<float>()); });
    refused([&] { ss::convert(gpu, copy.m.as<float>(), arrays[0]); });
  });
}

TEST_CASE("another GPU's memory is refused, and a list stays on its own GPU") {
  on_gpu([] {
    const stream queue;
    std::vector<tensor> host{random_tensor(listed, 5)};
    const std::vector<gpu_tensor> copies = upload(queue, host);
    const auto list = gpu::make_list(queue, listed.rule, copies);
    require(cudaSetDevice(2));
    CHECK_THAT(refusal([&] { gpu::grad_norm(nullptr, copies[0].gradient); }),
               contains("is on GPU 0") && contains("cudaSetDevice(0)"));
    list->step({.step = 1});
    list->step_with_state({});
    CHECK(list->report().grad_norm == list->grad_norm());
    CHECK(ss::detail::current_gpu() == 2);
    require(cudaSetDevice(0));
  });
}

TEST_CASE(
    "a container uploads offloaded weights only after the caller's kernels have written them") {
  on_stand_in({.timing = stand_in::pace::lazy}, [] {
    const stream queue;
    const ss::cuda gpu{.stream = queue};
    ss::layout model;
    model.add_unit("w", {{.name = "w", .shape = {300}}});
    const ss::partition split(model, ss::zero<3>{}, 0, 1);
    ss::single_rank alone;
    ss::parameter_shard<ss::precision::fp32, ss::cuda> weights(
        split, alone, {.offload = ss::offload_options::to(ss::tier::host, ss::zero<3>{})}, gpu);
    weights.initialize([](ss::tensor_id, std::size_t, std::span<float> values) {
      std::ranges::fill(values, 1.0F);
    });
    ss::detail::backend<ss::cuda>::zero(gpu, weights.owned(split.owned_pieces().front()));
    weights.publish();
    const auto gathered = weights.gather(ss::unit_id{0});
    // Lets the upload run as early as it can.
    require(cudaStreamSynchronize(stream_after(queue, 2)));
    CHECK(ss::grad_norm(gpu, gathered[0]) == 0);
  });
}

TEST_CASE("the norm needs no memory pool") {
  on_stand_in({.has_memory_pools = false}, [] {
    const stream queue;
    tensor host = fresh_tensor(fp32_adamw, 4, 0.0F, 1.5F);
    const gpu_tensor copy(queue, host);
    CHECK(gpu::grad_norm(queue, copy.gradient) == 3.0);
    CHECK(cudaGetLastError() == cudaSuccess);
  });
}

/// Overwrites the gradient once the norm's threads have read it, so a second read would show.
struct spoiling_group : stand_in::host_group {
  std::span<float> gradient;
  mutable int barriers = 0;

  template <class Work>
  void each_thread(Work work) const {
    host_group::each_thread(work);
    if (++barriers == 2) {
      std::ranges::fill(gradient, 1e-30F);
    }
  }
};

TEST_CASE("the norm reads a block of zeros once, and only tiny values again") {
  using tensors = ss::detail::one_tensor<const float*>;
  using body = ss::detail::norm_body<float, tensors>;
  const std::size_t size = GENERATE(256U, 100U);
  for (const float last : {0.0F, -0.0F, 1e-30F}) {
    std::vector<float> gradient(size);
    gradient.back() = last;
    ss::detail::exact_sum total;
    body::shared memory{};
    std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
    body{tensors::of(gradient.data(), size), &total}(spoiling_group{{0, 1, random}, gradient},
                                                     memory);
    CHECK((ss::squared_norm(total).norm() != 0) == (last != 0));
  }
}

TEST_CASE("moment blocks have the CPU's bits at any length and alignment, with NaNs among them") {
  struct arrays {
    std::vector<ss::bf16> weights;
    std::vector<std::int8_t> remainders;
    std::vector<ss::moment_block> moments;
  };
  const std::size_t skipped = GENERATE(0U, 1U);
  const std::size_t size = GENERATE(1U, 33U, 256U, 8192U + 75U);
  std::vector<ss::bf16> gradient(skipped + size);
  arrays start{gradient, std::vector<std::int8_t>(gradient.size()),
               std::vector<ss::moment_block>(ss::moment_block::count_for(size))};
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    const float special = special_magnitudes.at(i / 41 % special_magnitudes.size());
    gradient[i] = ss::bf16(i % 41 == 7 ? special : std::sin(static_cast<float>(i)));
  }
  const auto stepped = [&](auto device, const std::function<void()>& wait) {
    arrays mine = start;
    for (int step = 1; step <= 2; ++step) {
      ss::step(device, ss::adamw{}, {.step = step},
               ss::split_weights{std::span{mine.weights}.subspan(skipped),
                                 std::span{mine.remainders}.subspan(skipped)},
               std::span<const ss::bf16>{gradient}.subspan(skipped), std::span{mine.moments});
    }
    wait();
    return mine;
  };
  const arrays expected = stepped(ss::cpu<>{.threads = 1}, [] {});
  on_stand_in({.reads_pageable_memory = true}, [&] {
    const stream queue;
    const arrays actual = stepped(ss::cuda{.stream = queue}, [&] { queue.wait(); });
    CHECK(std::ranges::equal(as_bytes(std::span{actual.moments}),
                             as_bytes(std::span{expected.moments})));
    CHECK(std::ranges::equal(actual.weights, expected.weights, [](ss::bf16 a, ss::bf16 b) {
      return a.bits() == b.bits() ||
             (std::isnan(static_cast<float>(a)) && std::isnan(static_cast<float>(b)));
    }));
  });
}

TEST_CASE("bad settings are refused before any launch") {
  on_gpu([] {
    const stream queue;
    std::vector<tensor> host{random_tensor(listed, 5)};
    const std::vector<gpu_tensor> copies = upload(queue, host);
    const auto list = gpu::make_list(queue, listed.rule, copies);
    const auto bad_rule = gpu::make_list(queue, ss::adamw{.beta2 = 1.0}, copies);
    const auto refused = [](const std::string& word, const std::function<void()>& call) {
      CHECK(quiet_launches([&] { CHECK_THAT(refusal(call), contains(word)); }) == 0);
    };
    refused("step is 0", [&] { list->step({}); });
    refused("grad_scale", [&] { list->step_with_state({.grad_scale = quiet_nan}); });
    refused("beta2", [&] { bad_rule->step({.step = 1}); });
    refused("beta2", [&] { bad_rule->step_with_state({}); });
    const ss::cuda gpu{.stream = queue};
    refused("max_grad_norm", [&] { const ss::cuda_step_state s(gpu, {.max_grad_norm = -1}); });
    refused("steps_taken", [&] { const ss::cuda_step_state s(gpu, {.steps_taken = -1}); });
  });
}

TEST_CASE("no driver, no GPU and no room are resource errors that say what to do") {
  std::vector<float> values(8);
  for (const cudaError_t cause : {cudaErrorInsufficientDriver, cudaErrorNoDevice}) {
    on_stand_in({.driver_error = cause}, [&] {
      const auto check = [&](const std::function<void()>& call) {
        CHECK_THAT(refusal<ss::resource_error>(call), contains("no usable GPU") &&
                                                          contains(cudaGetErrorName(cause)) &&
                                                          contains("nvidia-smi"));
      };
      const auto part = [&](std::size_t k) { return std::span{values}.subspan(2 * k, 2); };
      check([] { const ss::buffer<float> fresh(ss::cuda{}, 8); });
      check([] { const ss::cuda_step_state state(ss::cuda{}); });
      check([&] { step_fp32({}, part(0), part(1), part(2), part(3)); });
    });
  }
  on_gpu([] {
    CHECK_THAT(
        refusal<ss::resource_error>([] { const ss::buffer<float> b(ss::cuda{}, 25'000'000'000); }),
        contains("100000000000 bytes") && contains("higher ZeRO stage"));
  });
}

TEST_CASE("a failure of any CUDA call is an error that names it, and leaks nothing") {
  std::set<std::string> failed;
  on_gpu([&] {
    const stream queue;
    std::vector<tensor> host{random_tensor(listed, 5)};
    const std::vector<gpu_tensor> copies = upload(queue, host);
    tensor one = random_tensor(fp32_adamw, 5);
    const gpu_tensor copy(queue, one);
    for (std::size_t successes = 0;; ++successes) {
      std::unique_ptr<gpu::list> list;
      ss::buffer<float> fresh;
      stand_in::fail_call_after(successes);
      const std::string error = refusal<ss::error>([&] {
        fresh = {ss::cuda{.stream = queue}, 5};
        gpu::step(queue, fp32_adamw.rule, {.step = 1}, copy);
        gpu::convert(queue, copy.m, copy.v);
        gpu::grad_norm(queue, copy.gradient);
        list = gpu::make_list(queue, listed.rule, copies);
        list->step({.step = 1});
        list->step_with_state({});
        list->report();
      });
      const std::string call = stand_in::take_failed_call();
      queue.wait();
      if (call.empty()) {
        break;
      }
      CAPTURE(successes);
      CHECK_THAT(error, contains(call) && contains("cudaErrorUnknown"));
      CHECK(cudaGetLastError() == cudaSuccess);
      failed.insert(call);
    }
  });
  CHECK(failed.size() >= 7);
}

}  // namespace
}  // namespace test
