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

/// NCCL's all-to-all is a group of sends and receives. `all` has every rank of the job, so a team
/// needs no communicator of its own for this.
inline ncclResult_t queue_all_to_all(const transfer& what, ncclComm_t all, cudaStream_t stream) {
  ncclResult_t result = ncclGroupStart();
  if (result != ncclSuccess) {
    return result;
  }
  for (std::size_t place = 0; place < what.among.size; ++place) {
    const auto peer = static_cast<int>(what.among.member(place));
    for (std::size_t run = 0; run < what.runs && is_accepted(result); ++run) {
      result =
          ncclSend(what.from + what.source(place, run), what.bytes, ncclUint8, peer, all, stream);
      if (is_accepted(result)) {
        result = ncclRecv(what.target(place, run), what.bytes, ncclUint8, peer, all, stream);
      }
    }
  }
  const ncclResult_t ended = ncclGroupEnd();  // Also after a failure: groups are per thread.
  return is_accepted(result) ? ended : result;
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
