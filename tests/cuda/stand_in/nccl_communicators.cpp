// The life and the errors of communicators.

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "cuda/stand_in/nccl_faults.hpp"
#include "cuda/stand_in/nccl_state.hpp"

namespace stand_in {
namespace {

/// Nothing is ever freed, so that a use after the end is reported instead of crashing.
struct registry {
  std::deque<clique> cliques;
  std::deque<ncclComm> communicators;
  std::string last_error;
};

registry& nccl() {
  static auto* const only = new registry;
  return *only;
}

ncclComm_t create(runtime& cuda, clique* ranks, int rank, int size, int gpu, bool blocking) {
  ++cuda.tally.communicators;
  ncclComm& comm = nccl().communicators.emplace_back();
  std::tie(comm.ranks, comm.rank, comm.size, comm.gpu, comm.blocking) =
      std::tuple{ranks, rank, size, gpu, blocking};
  return &comm;
}

bool blocks(const ncclConfig_t* config, bool otherwise) {
  return config == nullptr || config->blocking == NCCL_CONFIG_UNDEF_INT ? otherwise
                                                                        : config->blocking != 0;
}

ncclResult_t check_alive(runtime& cuda, const char* name, ncclComm_t comm) {
  if (comm == nullptr || comm->destroyed) {
    return misuse(cuda, std::string(name) + " on a null, destroyed or aborted communicator",
                  ncclInvalidArgument);
  }
  return ncclSuccess;
}

ncclResult_t end(const char* name, ncclComm_t comm, bool abort) {
  runtime& cuda = state();
  const std::scoped_lock lock(cuda.mutex);
  if (comm == nullptr || check_alive(cuda, name, comm) != ncclSuccess) {
    return comm == nullptr ? ncclSuccess : ncclInvalidArgument;
  }
  --cuda.tally.communicators;
  cuda.tally.device_bytes -= comm->connection_bytes;
  comm->ranks->destroying += abort ? 0 : 1;
  if (comm->unborn != nullptr) {
    *comm->unborn = create(cuda, &nccl().cliques.emplace_back(), 0, 1, comm->gpu, false);
  }
  comm->destroyed = true;
  comm->unfinished = nullptr;
  comm->aborted.store(abort, std::memory_order_relaxed);
  for (task* kernel : std::exchange(comm->kernels, {})) {
    if (!abort) {
      block_on(cuda, *kernel);
    }
  }
  while (!abort && comm->is_child && comm->ranks->destroying < comm->size) {
    cuda.mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    cuda.mutex.lock();
  }
  return ncclSuccess;
}

ncclResult_t read(const char* name, ncclComm_t comm, int ncclComm::* field, int* value) {
  return nccl_call(name, comm, [&](runtime& /*cuda*/) {
    *value = comm->*field;
    return ncclSuccess;
  });
}

}  // namespace

ncclResult_t misuse(runtime& cuda, const std::string& what, ncclResult_t result) {
  ++cuda.tally.nccl_misuses;
  nccl().last_error = what;
  return result;
}

ncclResult_t nccl_call(const char* name, ncclComm_t comm, const nccl_body& body) {
  runtime& cuda = state();
  const std::scoped_lock lock(cuda.mutex);
  if (const ncclResult_t result = check_alive(cuda, name, comm); result != ncclSuccess) {
    return result;
  }
  if (comm->unfinished) {
    return misuse(cuda, std::string(name) + " while an earlier call is in progress");
  }
  return injected_failure(name) ? ncclSystemError : body(cuda);
}

ncclResult_t finish(runtime& cuda, ncclComm_t comm, nccl_body rest) {
  if (!comm->blocking) {
    comm->unfinished = std::move(rest);
    comm->polls_left = 1;
    return ncclInProgress;
  }
  ncclResult_t result = rest(cuda);
  for (; result == ncclInProgress; result = rest(cuda)) {
    cuda.mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    cuda.mutex.lock();
  }
  return result;
}

void break_network(ncclComm_t comm, ncclResult_t error) {
  const std::scoped_lock lock(state().mutex);
  nccl().last_error = "the stand-in's network is down";
  comm->async_error.store(error, std::memory_order_relaxed);
  for (ncclComm_t child : comm->children) {
    child->async_error.store(error, std::memory_order_relaxed);
  }
}

bool was_aborted(ncclComm_t comm) { return comm->aborted.load(std::memory_order_relaxed); }

}  // namespace stand_in

using stand_in::clique;
using stand_in::nccl;
using stand_in::runtime;
using stand_in::state;

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const std::scoped_lock lock(state().mutex);
  const std::size_t index = nccl().cliques.size();
  nccl().cliques.emplace_back();
  *uniqueId = {};
  std::memcpy(uniqueId->internal, &index, sizeof index);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  runtime& cuda = state();
  const std::scoped_lock lock(cuda.mutex);
  std::size_t index = 0;
  std::memcpy(&index, commId.internal, sizeof index);
  if (index >= nccl().cliques.size() || rank < 0 || rank >= nranks) {
    return misuse(cuda, "a bad rank, or an id from another process", ncclInvalidArgument);
  }
  clique* ranks = &nccl().cliques[index];
  const int gpu = stand_in::current_gpu();
  ranks->gpu_of_rank[rank] = gpu;
  *comm = stand_in::create(cuda, ranks, rank, nranks, gpu, stand_in::blocks(config, true));
  return finish(cuda, *comm, [=](runtime& later) {
    if (std::cmp_less(ranks->gpu_of_rank.size(), nranks)) {
      return ncclInProgress;
    }
    const auto here = [gpu](auto entry) { return entry.second == gpu; };
    return std::ranges::count_if(ranks->gpu_of_rank, here) == 1
               ? ncclSuccess
               : misuse(later, "two ranks of a communicator share a GPU; call cudaSetDevice");
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return ncclCommInitRankConfig(comm, nranks, commId, rank, nullptr);
}

/// `*newcomm` stays null until the parent's call has finished, or has been aborted.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  *newcomm = nullptr;
  const ncclResult_t result = stand_in::nccl_call(__func__, comm, [&](runtime& cuda) {
    clique::split* split = &comm->ranks->splits[comm->splits++];
    split->choices[comm->rank] = {color, key};
    comm->unborn = newcomm;
    return finish(
        cuda, comm, [=, blocking = stand_in::blocks(config, comm->blocking)](runtime& later) {
          if (std::cmp_less(split->choices.size(), comm->size)) {
            return ncclInProgress;
          }
          comm->unborn = nullptr;
          if (color == NCCL_SPLIT_NOCOLOR) {
            return ncclSuccess;
          }
          int rank = 0;
          int size = 0;
          for (const auto& [other, choice] : split->choices) {
            if (choice.first == color) {
              ++size;
              rank += std::pair{choice.second, other} < std::pair{key, comm->rank} ? 1 : 0;
            }
          }
          clique*& ranks = split->children[color];
          ranks = ranks != nullptr ? ranks : &nccl().cliques.emplace_back();
          *newcomm = comm->children.emplace_back(
              stand_in::create(later, ranks, rank, size, comm->gpu, blocking));
          (*newcomm)->is_child = true;
          return ncclSuccess;
        });
  });
  // NCCL reports success for an unfinished split; only the parent's state tells.
  return result == ncclInProgress ? ncclSuccess : result;
}

/// Waits for the communicator's kernels, however long that takes. One that came from a split waits
/// for its other ranks too.
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return stand_in::end(__func__, comm, false); }

/// Tells this rank's kernels to stop, and does not wait. The other ranks are not told.
ncclResult_t ncclCommAbort(ncclComm_t comm) { return stand_in::end(__func__, comm, true); }

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return stand_in::read(__func__, comm, &ncclComm::size, count);
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return stand_in::read(__func__, comm, &ncclComm::rank, rank);
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return stand_in::read(__func__, comm, &ncclComm::gpu, device);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  runtime& cuda = state();
  const std::scoped_lock lock(cuda.mutex);
  if (const ncclResult_t result = stand_in::check_alive(cuda, __func__, comm);
      result != ncclSuccess) {
    return result;
  }
  if (stand_in::injected_failure(__func__)) {
    return ncclSystemError;
  }
  if (comm->unfinished) {
    *asyncError = comm->polls_left-- > 0 ? ncclInProgress : comm->unfinished(cuda);
    if (*asyncError == ncclInProgress) {
      return ncclSuccess;
    }
    comm->unfinished = nullptr;
    if (*asyncError != ncclSuccess) {
      comm->async_error.store(*asyncError, std::memory_order_relaxed);
    }
  }
  *asyncError = comm->async_error.load(std::memory_order_relaxed);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* names[] = {
      "ncclSuccess",         "ncclUnhandledCudaError", "ncclSystemError", "ncclInternalError",
      "ncclInvalidArgument", "ncclInvalidUsage",       "ncclRemoteError", "ncclInProgress"};
  return result <= ncclInProgress ? names[result] : "an unknown result";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  const std::scoped_lock lock(state().mutex);
  copy = nccl().last_error;
  return copy.c_str();
}
