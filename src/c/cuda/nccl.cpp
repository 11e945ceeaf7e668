// Ranks over the caller's NCCL communicator. It launches no kernel, and so needs no nvcc.

#include <memory>

#include <shardstep/comm/nccl.cuh>

#include "../handles.hpp"

namespace shardstep::detail::c {
extern "C" {

shardstep_status shardstep_ranks_create_nccl(ncclComm_t comm, double timeout,
                                             shardstep_ranks** ranks) {
  return create(ranks, [&] {
    return ranks_over(
        std::make_shared<nccl_communicator>(comm, with_timeout<nccl_options>(timeout)));
  });
}

shardstep_status shardstep_ranks_nccl_aborted(const shardstep_ranks* ranks, bool* aborted) {
  return guarded([&] {
    const auto* nccl =
        dynamic_cast<const nccl_communicator*>(gpu_transport_of(non_null("ranks", ranks)->ref));
    if (nccl == nullptr) {
      fail("these ranks are not over NCCL; pass those of shardstep_ranks_create_nccl");
    }
    *non_null("aborted", aborted) = nccl->aborted();
  });
}
}
}  // namespace shardstep::detail::c
