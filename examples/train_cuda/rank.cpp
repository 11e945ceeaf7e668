#include "rank.hpp"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include <nccl.h>

#include <shardstep/comm/nccl.cuh>

#include "runtime.hpp"

namespace train_cuda {
namespace {

void check_nccl(ncclResult_t result, const std::string& call) {
  if (result != ncclSuccess) {
    throw std::runtime_error(call + " gave " + ncclGetErrorString(result) +
                             "; NCCL_DEBUG=WARN shows why");
  }
}

void take_gpu(const seat& mine) {
  int gpus = 0;
  check_cuda(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
  if (mine.local_rank >= gpus) {
    throw std::invalid_argument("there is no GPU " + std::to_string(mine.local_rank) +
                                "; NCCL needs one for each rank, so start at most " +
                                std::to_string(gpus) + " on this machine");
  }
  check_cuda(cudaSetDevice(mine.local_rank), "cudaSetDevice");
}

ncclComm_t join(const seat& mine, std::chrono::duration<double> timeout) {
  ncclUniqueId id{};
  const bool writes = mine.rank == 0 && mine.ranks > 1;
  if (mine.rank == 0) {
    check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  } else {
    wait_for_id(mine.id_file, as_writable_bytes(std::span{&id, 1}), timeout);
  }
  if (writes) {
    write_id(mine.id_file, as_bytes(std::span{&id, 1}));
  }
  ncclComm_t comm = nullptr;
  // Only a communicator that does not block can safely be aborted in the middle of a call.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclResult_t joined = ncclCommInitRankConfig(&comm, mine.ranks, id, mine.rank, &config);
  const auto deadline = std::chrono::steady_clock::now() +
                        std::max<std::chrono::duration<double>>(timeout, std::chrono::minutes{2});
  while (joined == ncclInProgress && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
    check_nccl(ncclCommGetAsyncError(comm, &joined), "ncclCommGetAsyncError");
  }
  if (writes) {
    std::filesystem::remove(mine.id_file);
  }
  check_nccl(joined, "waiting for all ranks in ncclCommInitRankConfig");
  return comm;
}

}  // namespace

std::vector<float> run_rank(const settings& chosen, const seat& mine, const observer& observe) {
  if (chosen.mode == "graph" && mine.ranks > 1) {
    throw std::invalid_argument("--mode graph uses one GPU alone; start one process");
  }
  take_gpu(mine);
  if (chosen.mode == "graph") {
    return train_in_graph(chosen, observe);
  }

  const std::chrono::duration<double> timeout{chosen.timeout};
  ncclComm_t comm = join(mine, timeout);
  std::vector<float> weights;
  {
    // After an error `comm` is left to the exit of the process: it may have been aborted, and if
    // not, destroying it could wait for the other ranks.
    shardstep::nccl_communicator ranks(comm, {.timeout = timeout});
    weights = train_sharded(chosen, ranks, observe);
  }
  const ncclResult_t destroyed = ncclCommDestroy(comm);
  check_nccl(destroyed == ncclInProgress ? ncclSuccess : destroyed, "ncclCommDestroy");
  return weights;
}

}  // namespace train_cuda
