// NCCL between processes has the CPU's bits. tests/run-gpu starts one of these for each rank, with
// torchrun's variables, and with SHARDSTEP_TEST_ID_FILE naming a new path.

#include <chrono>
#include <cstdlib>
#include <optional>

#include "cuda/nccl_ranks.hpp"
#include "cuda/zero_bits.hpp"
#include "support/catch.hpp"
#include "train_cuda/job.hpp"

namespace test::gpu {
namespace {

ncclComm_t join(const train_cuda::seat& mine) {
  require(cudaSetDevice(mine.local_rank));
  ncclUniqueId id{};
  if (mine.rank == 0) {
    REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
    train_cuda::write_id(mine.id_file, as_bytes(std::span{&id, 1}));
  } else {
    train_cuda::wait_for_id(mine.id_file, as_writable_bytes(std::span{&id, 1}),
                            std::chrono::minutes{1});
  }
  ncclComm_t comm = nullptr;
  REQUIRE(ncclCommInitRank(&comm, mine.ranks, id, mine.rank) == ncclSuccess);
  return comm;
}

TEST_CASE("processes over NCCL have the CPU's bits at every stage and offload", "[.][processes]") {
  const char* id_file = std::getenv("SHARDSTEP_TEST_ID_FILE");  // NOLINT(concurrency-mt-unsafe)
  REQUIRE(id_file != nullptr);
  const train_cuda::seat mine = train_cuda::seat_from_launcher(id_file).value();
  ncclComm_t comm = join(mine);
  {
    ss::nccl_communicator ranks(comm, {.timeout = std::chrono::seconds{30}});
    const launcher in_this_process = [&](int /*size*/, const auto& work) { work(ranks); };
    check_stages(mine.ranks, in_this_process);

    if (mine.ranks == 2) {
      check_native_pairs(in_this_process);
    }
  }
  CHECK(ncclCommDestroy(comm) == ncclSuccess);
}

}  // namespace
}  // namespace test::gpu
