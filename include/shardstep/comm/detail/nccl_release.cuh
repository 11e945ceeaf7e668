#pragma once

// Ends NCCL communicators without waiting for ever. Both of NCCL's ways can block: an abort on the
// GPU, and destruction on the other ranks.

#include <chrono>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include <nccl.h>

#include <shardstep/comm/detail/nccl_calls.cuh>
#include <shardstep/cuda/check.cuh>
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

/// Calls `end`, which is ncclCommAbort or ncclCommDestroy, on all at once. An abort frees GPU
/// memory, which waits for the others' stuck kernels too, so taking turns could hang. Returns false
/// if a call has not returned after a minute; its thread is then left behind.
inline bool release_all(const std::vector<ncclComm_t>& comms, ncclResult_t (*end)(ncclComm_t),
                        int gpu) {
  std::vector<std::pair<std::future<ncclResult_t>, std::jthread>> calls;
  for (ncclComm_t comm : comms) {
    std::packaged_task<ncclResult_t()> call([=] {
      // NCCL goes back to the thread's current GPU afterwards, and would make a context on GPU 0.
      check_cuda_release(cudaSetDevice(gpu), "cudaSetDevice");
      return end(comm);
    });
    std::future<ncclResult_t> result = call.get_future();
    calls.emplace_back(std::move(result), std::jthread(std::move(call)));
  }
  bool have_all_returned = true;
  awake_timer timer;
  for (auto& [result, thread] : calls) {
    bool has_returned = false;
    while (!has_returned && timer.waited() < std::chrono::minutes{1}) {
      has_returned = result.wait_for(std::chrono::milliseconds{100}) == std::future_status::ready;
    }
    has_returned ? thread.join() : thread.detach();
    have_all_returned = have_all_returned && has_returned;
    if (const ncclResult_t status = has_returned ? result.get() : ncclSuccess;
        !is_accepted(status)) {
      print_line(
          concat("shardstep: releasing an NCCL communicator gave ", ncclGetErrorString(status)));
    }
  }
  return have_all_returned;
}

}  // namespace shardstep::detail
