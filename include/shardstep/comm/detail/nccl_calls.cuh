#pragma once

// A `transfer` in NCCL's terms.

#include <array>
#include <cstddef>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <shardstep/comm/detail/transport.hpp>

namespace shardstep::detail {

inline bool is_accepted(ncclResult_t result) {
  return result == ncclSuccess || result == ncclInProgress;
}

/// Calls `queue(k)` for each k below `count` in one of NCCL's groups, until one fails.
template <class Queue>
ncclResult_t queue_group(std::size_t count, Queue queue) {
  ncclResult_t result = ncclGroupStart();
  if (result != ncclSuccess) {
    return result;
  }
  for (std::size_t k = 0; k < count && is_accepted(result); ++k) {
    result = queue(k);
  }
  const ncclResult_t ended = ncclGroupEnd();  // Also after a failure: groups are per thread.
  return is_accepted(result) ? ended : result;
}

/// NCCL's all-to-all is a group of sends and receives. `all` has every rank of the job, so a team
/// needs no communicator of its own for this.
inline ncclResult_t queue_all_to_all(const transfer& what, ncclComm_t all, cudaStream_t stream) {
  return queue_group(what.among.size * what.runs, [&](std::size_t k) {
    const std::size_t place = k / what.runs;
    const std::size_t run = k % what.runs;
    const auto peer = static_cast<int>(what.among.member(place));
    const ncclResult_t sent =
        ncclSend(what.from + what.source(place, run), what.bytes, ncclUint8, peer, all, stream);
    return is_accepted(sent)
               ? ncclRecv(what.target(place, run), what.bytes, ncclUint8, peer, all, stream)
               : sent;
  });
}

/// The other two need a communicator of just the team, and slots that lie end to end.
inline ncclResult_t queue_transfer(const transfer& what, ncclComm_t comm, cudaStream_t stream) {
  if (what.kind == collective::all_to_all) {
    return queue_all_to_all(what, comm, stream);
  }
  if (what.kind == collective::all_gather) {
    return ncclAllGather(what.from, what.to, what.bytes, ncclUint8, comm, stream);
  }
  // NCCL divides floats before it adds them, so a mean in fp16 does not overflow.
  constexpr std::array types{ncclFloat32, ncclBfloat16, ncclFloat16};
  return ncclReduceScatter(what.from, what.to, what.bytes / (what.type == summand::fp32 ? 4 : 2),
                           types.at(static_cast<std::size_t>(what.type)), ncclAvg, comm, stream);
}

}  // namespace shardstep::detail
