#pragma once

// The calls into NCCL, with the timeout and the abort that NCCL leaves to its caller.

#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <future>
#include <span>
#include <string>
#include <string_view>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <shardstep/comm/detail/call_checks.hpp>
#include <shardstep/comm/detail/device_transport.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/cuda/stream.cuh>
#include <shardstep/system/home_process.hpp>

namespace shardstep::detail {

/// Two NCCL communicators that live and fail together: the caller's, for tensors, and one split
/// from it for the host's small messages. NCCL runs one communicator's calls in order, so on a
/// single one the host would wait for the GPU to catch up every time that ranks compare calls.
class nccl_session : public device_transport {
 public:
  nccl_session(ncclComm_t borrowed, std::chrono::duration<double> timeout)
      : data_(borrowed), timeout_(timeout) {
    if (borrowed == nullptr) {
      fail("the NCCL communicator is null; create it with ncclCommInitRank first");
    }
    check_timeout(timeout);
    int its_gpu = 0;
    int current_gpu = 0;
    call(data_, "ncclCommUserRank", [&] { return ncclCommUserRank(data_, &rank_); });
    call(data_, "ncclCommCount", [&] { return ncclCommCount(data_, &size_); });
    call(data_, "ncclCommCuDevice", [&] { return ncclCommCuDevice(data_, &its_gpu); });
    try {
      check_cuda(cudaGetDevice(&current_gpu), "cudaGetDevice");
    } catch (const error& failure) {
      abort(failure.what());
      throw;
    }
    if (its_gpu != current_gpu) {
      fail("the NCCL communicator is on GPU ", its_gpu, " but this thread is on GPU ", current_gpu,
           "; call cudaSetDevice(", its_gpu, ") first");
    }
    call(data_, "ncclCommSplit",
         [&] { return ncclCommSplit(data_, 0, rank_, &control_, nullptr); });
    // A non-blocking split can return success first, and set `control_` later from another thread.
    wait_until([&] {
      return is_ready(data_, "ncclCommSplit") && std::atomic_ref(control_).load() != nullptr &&
             is_ready(control_, "ncclCommSplit");
    });
  }

  ~nccl_session() override {
    if (!constructed_) {
      abort("its construction failed");
    } else if (!aborted() && !home.is_away()) {
      // Destroying can wait for peers, which will not follow a rank that is unwinding.
      report(std::uncaught_exceptions() > 0 ? ncclCommAbort(control_) : ncclCommDestroy(control_));
    }
  }

  /// This rank and the number of ranks, as in the NCCL communicator.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Whether the caller's NCCL communicator has been aborted, and so must not be destroyed.
  [[nodiscard]] bool aborted() const { return !aborted_because_.empty(); }

  /// Aborts both communicators, which makes their kernels exit. Every later call throws.
  void abort(std::string_view reason) {
    if (aborted() || home.is_away()) {
      return;
    }
    aborted_because_ = concat("rank ", rank_, " aborted its NCCL communicator, which must not be ",
                              "used or destroyed now: ", reason);
    // Both at once: an abort frees GPU memory, which waits for the other communicator's stuck
    // kernels too, so one after the other can hang.
    auto control_aborted = std::async(
        [control = control_] { return control != nullptr ? ncclCommAbort(control) : ncclSuccess; });
    report(ncclCommAbort(data_));
    report(control_aborted.get());
  }

  void queue_all_gather(std::span<const std::byte> mine, std::span<std::byte> all,
                        void* stream) override {
    all_gather_on(data_, mine, all.data(), static_cast<cudaStream_t>(stream));
  }

  void queue_all_to_all(std::span<const std::byte> from, std::size_t stride,
                        std::span<std::byte> to, void* stream) override {
    all_to_all_on(data_, from.data(), stride, to, static_cast<cudaStream_t>(stream));
  }

  void check_progress(std::chrono::duration<double> waited) override {
    require_alive();
    static_cast<void>(is_ready(data_, "a queued collective"));
    static_cast<void>(is_ready(control_, "a queued collective"));
    check_deadline(waited);
  }

 protected:
  /// Call it at the end of construction. If construction throws before that, the destructor aborts
  /// the borrowed communicator, because the caller then has no object on which to call `aborted`.
  void mark_constructed() { constructed_ = true; }

  [[nodiscard]] ncclComm_t control() const { return control_; }

  void require_alive() const {
    home.require_home("communicator");
    if (aborted()) {
      fail<communication_error>(aborted_because_);
    }
  }

  void all_gather_on(ncclComm_t comm, std::span<const std::byte> mine, std::byte* all,
                     cudaStream_t stream) {
    call(comm, "ncclAllGather",
         [&] { return ncclAllGather(mine.data(), all, mine.size(), ncclUint8, comm, stream); });
  }

  void all_to_all_on(ncclComm_t comm, const std::byte* from, std::size_t stride,
                     std::span<std::byte> to, cudaStream_t stream) {
    const std::size_t bytes = to.size() / static_cast<std::size_t>(size_);
    call(comm, "a group of ncclSend and ncclRecv", [&] {
      ncclResult_t result = ncclGroupStart();
      if (result != ncclSuccess) {
        return result;
      }
      for (int peer = 0; peer < size_ && is_accepted(result); ++peer) {
        const auto slot = static_cast<std::size_t>(peer);
        result = ncclSend(from + slot * stride, bytes, ncclUint8, peer, comm, stream);
        if (is_accepted(result)) {
          result = ncclRecv(to.data() + slot * bytes, bytes, ncclUint8, peer, comm, stream);
        }
      }
      const ncclResult_t ended = ncclGroupEnd();  // Also after a failure: groups are per thread.
      return is_accepted(result) ? ended : result;
    });
  }

  /// Makes an NCCL call. On a non-blocking communicator, waits until it has been queued.
  template <class Call>
  void call(ncclComm_t comm, std::string_view name, Call make_call) {
    require_alive();
    const ncclResult_t result = make_call();
    if (result == ncclInProgress) {
      wait_until([&] { return is_ready(comm, name); });
    } else if (result != ncclSuccess) {
      give_up_on(result, comm, name);
    }
  }

  home_process home;

 private:
  static bool is_accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
  }

  bool is_ready(ncclComm_t comm, std::string_view name) {
    ncclResult_t state = ncclSuccess;
    if (const ncclResult_t asked = ncclCommGetAsyncError(comm, &state); asked != ncclSuccess) {
      give_up_on(asked, comm, "ncclCommGetAsyncError");
    }
    if (!is_accepted(state)) {
      give_up_on(state, comm, name);
    }
    return state == ncclSuccess;
  }

  template <class Done>
  void wait_until(Done done) {
    poll(done, [&](std::chrono::duration<double> waited) { check_deadline(waited); });
  }

  void check_deadline(std::chrono::duration<double> waited) {
    if (waited > timeout_) {
      abort(concat("the other ranks did not answer within ", timeout_.count(),
                   " s; if that is only slowness, raise the timeout"));
      require_alive();
    }
  }

  void give_up_on(ncclResult_t result, ncclComm_t comm, std::string_view name) {
    abort(concat(name, " gave ", ncclGetErrorString(result), " (", ncclGetLastError(comm), ")"));
    require_alive();
  }

  static void report(ncclResult_t result) noexcept {
    if (!is_accepted(result)) {
      print_line(
          concat("shardstep: releasing an NCCL communicator gave ", ncclGetErrorString(result)));
    }
  }

  ncclComm_t data_;
  ncclComm_t control_ = nullptr;
  std::chrono::duration<double> timeout_;
  int rank_ = 0;
  int size_ = 1;
  bool constructed_ = false;
  std::string aborted_because_;
};

}  // namespace shardstep::detail
