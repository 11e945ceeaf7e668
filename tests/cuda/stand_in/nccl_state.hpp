#pragma once

// Communicators of the NCCL stand-in, whose ranks are threads. Hosts use the runtime's lock;
// kernels see only the atomics and the `message`s.

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include <nccl.h>

#include "cuda/stand_in/runtime.hpp"

namespace stand_in {

/// What one rank's kernel hands another's. Every operation is made of these.
struct message {
  struct side {
    flag posted;
    task* kernel = nullptr;
    /// The operation, size and root, on which both sides must agree.
    std::string label;
  };
  side sender;
  side receiver;
  std::vector<std::byte> payload;
  flag offered;
  flag taken;
};

/// The messages from one rank to another, matched in order.
struct channel {
  std::deque<message> messages;
  std::size_t sends = 0;
  std::size_t receives = 0;
};

/// The ranks of one communicator.
struct clique {
  std::map<int, int> gpu_of_rank;
  /// How many ranks have begun to destroy it.
  int destroying = 0;
  /// By sender, receiver, and whether it carries collectives.
  std::map<std::tuple<int, int, bool>, channel> channels;

  /// One call of `ncclCommSplit`: each rank's colour and key, and the clique of each colour.
  struct split {
    std::map<int, std::pair<int, int>> choices;
    std::map<int, clique*> children;
  };
  std::map<std::size_t, split> splits;
};

}  // namespace stand_in

struct ncclComm {
  stand_in::clique* ranks = nullptr;
  int rank = 0;
  int size = 0;
  int gpu = 0;
  bool blocking = true;
  bool destroyed = false;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> async_error = ncclSuccess;
  std::vector<ncclComm_t> children;
  std::size_t splits = 0;
  bool is_child = false;
  /// Where the child of a split that is under way goes.
  ncclComm_t* unborn = nullptr;
  /// Each peer and direction, or collective, that it has used; and the memory that they took.
  std::set<std::string> connections;
  std::size_t connection_bytes = 0;
  std::vector<stand_in::task*> kernels;
  /// The rest of a call that returned `ncclInProgress`; it runs when the caller polls.
  std::function<ncclResult_t(stand_in::runtime&)> unfinished;
  int polls_left = 0;
};

namespace stand_in {

using nccl_body = std::function<ncclResult_t(runtime&)>;

/// Counts and describes a call that NCCL forbids.
ncclResult_t misuse(runtime& cuda, const std::string& what, ncclResult_t result = ncclInvalidUsage);

/// One call on a communicator, which must be alive and have no call in progress.
ncclResult_t nccl_call(const char* name, ncclComm_t comm, const nccl_body& body);

/// Repeats `rest` until it no longer gives `ncclInProgress`; or, if `comm` does not block, leaves
/// that to `ncclCommGetAsyncError`.
ncclResult_t finish(runtime& cuda, ncclComm_t comm, nccl_body rest);

}  // namespace stand_in
