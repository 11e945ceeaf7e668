// The C API on the GPU that the program is linked with, against the C API on the CPU. The tests
// build the first for AdamW in fp32.

#include <cstddef>
#include <future>
#include <stdexcept>
#include <vector>

#include <nccl.h>

#include "cuda/c_gpu.hpp"
#include "support/catch.hpp"

namespace test::c {
namespace {

void require_nccl(ncclResult_t result) {
  if (result != ncclSuccess) {
    throw std::runtime_error(ncclGetErrorString(result));
  }
}

/// One rank's life over NCCL, with the clean-up that the header asks for.
record record_over_nccl(const job& run, const ncclUniqueId& id, int rank, int count) {
  require(cudaSetDevice(rank));
  ncclComm_t comm = nullptr;
  require_nccl(ncclCommInitRank(&comm, count, id, rank));
  shardstep_ranks* made = nullptr;
  ok(shardstep_ranks_create_nccl(comm, 60, &made));
  handle<shardstep_ranks> ranks(made, shardstep_ranks_destroy);
  const record result = gpu().train(run, made);
  bool aborted = true;
  ok(shardstep_ranks_nccl_aborted(made, &aborted));
  ranks.reset();
  if (aborted) {
    throw std::runtime_error("the communicator was aborted");
  }
  require_nccl(ncclCommDestroy(comm));
  return result;
}

}  // namespace

TEST_CASE("C's steps, norms and conversions have the CPU's bits") {
  constexpr std::size_t size = 1001;
  // It converts, and then steps with what it converted and its norm.
  const auto work = [](const shardstep_device* device, float* all) {
    float* const narrow = all + 4 * size;
    ok(shardstep_convert(device, SHARDSTEP_FLOAT, all + size, SHARDSTEP_BF16, narrow, size));
    ok(shardstep_convert(device, SHARDSTEP_BF16, narrow, SHARDSTEP_FLOAT, all + size, size));
    shardstep_context context = shardstep_default_context(2);
    ok(shardstep_grad_norm(device, SHARDSTEP_BF16, narrow, size, &context.grad_scale));
    const shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
    const shardstep_arrays arrays{size, all, nullptr, all + size, {all + 2 * size, all + 3 * size}};
    ok(shardstep_step(device, &rule, &context, SHARDSTEP_FP32, &arrays));
  };
  on_gpu_every_way([&] { check_same_on_gpu(5 * size, work); });
}

TEST_CASE("so has C's ZeRO, on threads that share a GPU and over NCCL") {
  job run{.precision = SHARDSTEP_FP32, .stage = GENERATE(0, 1, 2, 3)};
  run.lent = run.stage == 1 ? lending::flat : lending::none;
  run.options.largest_resident_unit = 0;
  CAPTURE(run.stage);
  on_gpu([&] {
    CHECK((run_on_one_gpu(run, 2) == run_on_threads(run, 2)));

    const int count = most_nccl_threads() > 1 ? 2 : 1;
    ncclUniqueId id;
    require_nccl(ncclGetUniqueId(&id));
    std::vector<std::future<record>> ranks(static_cast<std::size_t>(count));
    for (int rank = 0; std::future<record> & each : ranks) {
      each = std::async(std::launch::async, record_over_nccl, run, id, rank++, count);
    }
    for (std::future<record>& each : ranks) {
      CHECK((each.get() == run_on_threads(run, count)));
    }
  });
}

}  // namespace test::c
