// Collectives and point-to-point calls. Each is a kernel on the caller's stream, which stays there
// until its peers' kernels have run or its communicator is aborted.

#include <algorithm>
#include <chrono>
#include <cstring>
#include <span>
#include <thread>
#include <utility>

#include <shardstep/core/half.hpp>

#include "cuda/stand_in/nccl_faults.hpp"
#include "cuda/stand_in/nccl_state.hpp"

namespace stand_in {
namespace {

std::atomic<bool> aborted_kernels_stay = false;

/// One rank's end of a message.
struct transfer {
  int peer;
  bool collective;
  std::string label;
  bool sends;
  std::span<const std::byte> from{};
  std::span<std::byte> to{};
  /// If set, it takes what arrives in place of a copy to `to`.
  std::function<void(std::span<const std::byte>)> combine{};
  message* link = nullptr;

  [[nodiscard]] message::side& mine() const { return sends ? link->sender : link->receiver; }
  [[nodiscard]] message::side& theirs() const { return sends ? link->receiver : link->sender; }
};

struct kernel {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<transfer> transfers;

  void operator()() const {
    if (exchange()) {
      return;
    }
    while (!was_aborted(comm) || aborted_kernels_stay.load(std::memory_order_relaxed)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    for (const transfer& each : transfers) {
      std::ranges::fill(each.to, std::byte{garbage});
    }
  }

  [[nodiscard]] bool wait(flag& awaited) const {
    return awaited.wait_unless([&] {
      return was_aborted(comm) || comm->async_error.load(std::memory_order_relaxed) != ncclSuccess;
    });
  }

  [[nodiscard]] bool exchange() const {
    for (const transfer& each : transfers) {
      if (each.sends) {
        each.link->payload.assign(each.from.begin(), each.from.end());
        each.link->offered.raise();
      }
    }
    return std::ranges::all_of(transfers, [&](const transfer& t) { return meet(t); }) &&
           std::ranges::all_of(transfers, [&](const transfer& t) { return t.sends || take(t); }) &&
           std::ranges::all_of(transfers, [&](const transfer& t) { return wait(t.link->taken); });
  }

  /// NCCL hangs or corrupts data when ranks disagree. This hangs, and says why.
  [[nodiscard]] bool meet(const transfer& each) const {
    if (!wait(each.theirs().posted)) {
      return false;
    }
    each.theirs().kernel->want();
    if (each.theirs().label != each.label) {
      comm->async_error.store(ncclInvalidUsage, std::memory_order_relaxed);
    }
    return each.theirs().label == each.label;
  }

  [[nodiscard]] bool take(const transfer& each) const {
    if (!wait(each.link->offered)) {
      return false;
    }
    const std::vector<std::byte> arrived = std::exchange(each.link->payload, {});
    each.combine ? each.combine(arrived) : void(std::ranges::copy(arrived, each.to.begin()));
    each.link->taken.raise();
    return true;
  }
};

thread_local int group_depth = 0;
thread_local kernel grouped;

ncclResult_t enqueue(runtime& cuda, kernel work) {
  ncclComm_t comm = work.comm;
  for (transfer& each : work.transfers) {
    const std::string connection = each.collective
                                       ? each.label.substr(0, each.label.find(' '))
                                       : (each.sends ? "to " : "from ") + std::to_string(each.peer);
    if (comm->connections.insert(connection).second) {
      comm->connection_bytes += cuda.chosen.connection_bytes;
      cuda.tally.device_bytes += cuda.chosen.connection_bytes;
    }
    channel& path =
        comm->ranks->channels[each.sends ? std::tuple{comm->rank, each.peer, each.collective}
                                         : std::tuple{each.peer, comm->rank, each.collective}];
    const std::size_t position = each.sends ? path.sends++ : path.receives++;
    each.link =
        position < path.messages.size() ? &path.messages[position] : &path.messages.emplace_back();
  }
  if (work.stream->capture != nullptr || cuda.enqueue(work.stream, work) != cudaSuccess) {
    return ncclUnhandledCudaError;
  }
  comm->kernels.push_back(work.stream->last);
  for (const transfer& each : work.transfers) {
    cuda.note_use(work.stream, each.sends ? each.from.data() : each.to.data());
    each.mine().kernel = work.stream->last;
    each.mine().label = each.label;
    each.mine().posted.raise();
  }
  return ncclSuccess;
}

ncclResult_t flush(runtime& cuda) {
  const kernel work = std::exchange(grouped, {});
  return finish(cuda, work.comm, [work](runtime& later) { return enqueue(later, work); });
}

ncclResult_t post(runtime& cuda, ncclComm_t comm, cudaStream_t handle,
                  const std::vector<transfer>& transfers) {
  cudaStream_t stream = cuda.resolve(handle);
  if (stream->gpu != comm->gpu) {
    return misuse(cuda, "the stream is on another GPU than the communicator");
  }
  if (grouped.comm != nullptr && (grouped.comm != comm || grouped.stream != stream)) {
    return misuse(cuda, "the stand-in's groups take one communicator and one stream");
  }
  for (const transfer& each : transfers) {
    const std::span<const std::byte> bytes = each.sends ? each.from : each.to;
    const runtime::place place = cuda.locate(bytes.data());
    if (each.peer < 0 || each.peer >= comm->size) {
      return misuse(cuda, "no such rank", ncclInvalidArgument);
    }
    if (!bytes.empty() && (place.block == nullptr || bytes.size() > place.room)) {
      return misuse(cuda, "a buffer is too short, or not CUDA memory", ncclInvalidArgument);
    }
  }
  grouped.comm = comm;
  grouped.stream = stream;
  grouped.transfers.insert(grouped.transfers.end(), transfers.begin(), transfers.end());
  return group_depth > 0 ? ncclSuccess : flush(cuda);
}

std::size_t size_of(ncclDataType_t type) {
  constexpr std::size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return type <= ncclBfloat16 ? sizes[type] : 1;
}

std::span<const std::byte> input(const void* buffer, std::size_t bytes) {
  return {static_cast<const std::byte*>(buffer), bytes};
}
std::span<std::byte> output(void* buffer, std::size_t bytes) {
  return {static_cast<std::byte*>(buffer), bytes};
}

/// Adds `from` over `count` to `to`, or replaces that. It rounds each time, as a ring does.
template <class T>
void add_share(std::span<const std::byte> from, std::span<std::byte> to, int count, bool replaces) {
  const auto* const shares = reinterpret_cast<const T*>(from.data());
  auto* const sums = reinterpret_cast<T*>(to.data());
  for (std::size_t i = 0; i < to.size() / sizeof(T); ++i) {
    const T share(static_cast<float>(shares[i]) / static_cast<float>(count));
    sums[i] = replaces ? share : T(static_cast<float>(sums[i]) + static_cast<float>(share));
  }
}

/// Buffers may overlap only in the way that NCCL calls in place.
bool badly_overlap(std::span<const std::byte> from, std::span<const std::byte> to,
                   std::size_t in_place_offset) {
  const std::less<> before;
  return before(from.data(), to.data() + to.size()) &&
         before(to.data(), from.data() + from.size()) && from.data() != to.data() + in_place_offset;
}

}  // namespace

void keep_aborted_kernels(bool keep) {
  aborted_kernels_stay.store(keep, std::memory_order_relaxed);
}

}  // namespace stand_in

using stand_in::input;
using stand_in::nccl_call;
using stand_in::output;
using stand_in::runtime;
using stand_in::transfer;

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, std::size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, comm, [&](runtime& cuda) {
    const std::size_t bytes = sendcount * stand_in::size_of(datatype);
    const auto slot = [&](int rank) { return static_cast<std::size_t>(rank) * bytes; };
    const auto all = output(recvbuff, slot(comm->size));
    if (stand_in::badly_overlap(input(sendbuff, bytes), all, slot(comm->rank))) {
      return misuse(cuda, "in place, ncclAllGather sends from this rank's own slot");
    }
    const std::string label = "all_gather " + std::to_string(bytes);
    std::vector<transfer> transfers;
    for (int peer = 0; peer < comm->size; ++peer) {
      const bool in_place = peer == comm->rank && sendbuff == all.data() + slot(peer);
      if (!in_place) {
        transfers.push_back({peer, true, label, true, input(sendbuff, bytes)});
        transfers.push_back({peer, true, label, false, {}, all.subspan(slot(peer), bytes)});
      }
    }
    return stand_in::post(cuda, comm, stream, transfers);
  });
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, std::size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return nccl_call(__func__, comm, [&](runtime& cuda) {
    const std::size_t bytes = recvcount * stand_in::size_of(datatype);
    const auto slot = [&](int rank) { return static_cast<std::size_t>(rank) * bytes; };
    const auto from = input(sendbuff, slot(comm->size));
    const auto to = output(recvbuff, bytes);
    if (op != ncclAvg ||
        (stand_in::badly_overlap(from, to, 0) && to.data() != from.data() + slot(comm->rank))) {
      return misuse(cuda,
                    "ncclReduceScatter: the stand-in only averages, and in place only into the "
                    "rank's own slot");
    }
    auto* add = datatype == ncclFloat16 ? stand_in::add_share<shardstep::fp16>
                                        : stand_in::add_share<shardstep::bf16>;
    add = datatype == ncclFloat32 ? stand_in::add_share<float> : add;
    const std::string label =
        "reduce_scatter " + std::to_string(bytes) + " " + std::to_string(datatype);
    std::vector<transfer> transfers;
    for (int turn = 1; turn <= comm->size; ++turn) {
      const int peer = (comm->rank + turn) % comm->size;
      transfers.push_back({peer, true, label, true, from.subspan(slot(peer), bytes)});
      transfers.push_back({peer, true, label, false, {}, to, [=, count = comm->size](auto arrived) {
                             add(arrived, to, count, turn == 1);
                           }});
    }
    return stand_in::post(cuda, comm, stream, transfers);
  });
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, std::size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return nccl_call(__func__, comm, [&](runtime& cuda) {
    const std::size_t bytes = count * stand_in::size_of(datatype);
    const auto from = input(sendbuff, comm->rank == root ? bytes : 0);
    if (root < 0 || root >= comm->size ||
        stand_in::badly_overlap(from, output(recvbuff, bytes), 0)) {
      return misuse(cuda, "ncclBroadcast: a bad root or overlapping buffers", ncclInvalidArgument);
    }
    const std::string label = "broadcast " + std::to_string(bytes) + " " + std::to_string(root);
    std::vector<transfer> transfers;
    for (int peer = 0; peer < comm->size; ++peer) {
      if (peer != comm->rank || sendbuff != recvbuff) {
        transfers.push_back({peer, true, label, true, from});
        transfers.push_back(
            {peer, true, label, false, {}, output(recvbuff, peer == root ? bytes : 0)});
      }
    }
    return stand_in::post(cuda, comm, stream, transfers);
  });
}

ncclResult_t ncclSend(const void* sendbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, comm, [&](runtime& cuda) {
    const auto from = input(sendbuff, count * stand_in::size_of(datatype));
    return stand_in::post(cuda, comm, stream,
                          {transfer{peer, false, std::to_string(from.size()), true, from}});
  });
}

ncclResult_t ncclRecv(void* recvbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, comm, [&](runtime& cuda) {
    const auto to = output(recvbuff, count * stand_in::size_of(datatype));
    return stand_in::post(cuda, comm, stream,
                          {transfer{peer, false, std::to_string(to.size()), false, {}, to}});
  });
}

ncclResult_t ncclGroupStart() {
  if (stand_in::injected_failure(__func__)) {
    return ncclSystemError;
  }
  ++stand_in::group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (stand_in::group_depth == 0) {
    const std::scoped_lock lock(stand_in::state().mutex);
    return misuse(stand_in::state(), "ncclGroupEnd without ncclGroupStart");
  }
  if (--stand_in::group_depth > 0 || stand_in::grouped.comm == nullptr) {
    return ncclSuccess;
  }
  const ncclResult_t result = nccl_call(__func__, stand_in::grouped.comm, stand_in::flush);
  stand_in::grouped = {};
  return result;
}
