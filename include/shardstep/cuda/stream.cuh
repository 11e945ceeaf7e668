#pragma once

// Owners of CUDA streams and events, and waits on them that can time out.

#include <chrono>
#include <memory>
#include <thread>

#include <cuda_runtime_api.h>

#include <shardstep/cuda/check.cuh>
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

/// A stream of the highest priority, so that short transfers are not queued behind long kernels.
class owned_stream {
 public:
  owned_stream() {
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
               "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
               "cudaStreamCreateWithPriority");
    stream_.reset(stream);
  }

  [[nodiscard]] cudaStream_t get() const { return stream_.get(); }

 private:
  struct destroy {
    void operator()(cudaStream_t stream) const {
      check_cuda_release(cudaStreamDestroy(stream), "cudaStreamDestroy");
    }
  };
  std::unique_ptr<CUstream_st, destroy> stream_;
};

/// A point in one stream that others can wait for. Until it is recorded, it counts as reached.
class event {
 public:
  event() {
    cudaEvent_t created = nullptr;
    check_cuda(cudaEventCreateWithFlags(&created, cudaEventDisableTiming),
               "cudaEventCreateWithFlags");
    event_.reset(created);
  }

  void record(cudaStream_t stream) const {
    check_cuda(cudaEventRecord(event_.get(), stream), "cudaEventRecord");
  }

  /// Makes later work on `stream` wait for the latest record.
  void hold(cudaStream_t stream) const {
    check_cuda(cudaStreamWaitEvent(stream, event_.get(), 0), "cudaStreamWaitEvent");
  }

  [[nodiscard]] cudaError_t query() const { return cudaEventQuery(event_.get()); }

 private:
  struct destroy {
    void operator()(cudaEvent_t created) const {
      check_cuda_release(cudaEventDestroy(created), "cudaEventDestroy");
    }
  };
  std::unique_ptr<CUevent_st, destroy> event_;
};

/// Waits until `done()`, calling `meanwhile(time waited)`, which may throw. CUDA's own waits have
/// no deadline, and would never return from a collective whose peer is gone.
template <class Done, class Meanwhile>
void poll(Done done, Meanwhile meanwhile) {
  using namespace std::chrono_literals;
  for (awake_timer timer; !done();) {
    const std::chrono::duration<double> waited = timer.waited();
    meanwhile(waited);
    if (waited < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }
}

/// Whether a stream or event query says that the work is done.
inline bool is_done(cudaError_t query) {
  if (query == cudaErrorNotReady) {
    return false;
  }
  check_cuda(query, "work on a stream");
  return true;
}

/// Whether `query()` says that nothing is running any more, after waiting up to `patience` for
/// that. A stream that failed runs nothing.
template <class Query>
bool ends_within(Query query, std::chrono::duration<double> patience) noexcept {
  bool at_rest = false;
  bool out_of_time = false;
  poll([&] { return (at_rest = query() != cudaErrorNotReady) || out_of_time; },
       [&](std::chrono::duration<double> waited) { out_of_time = waited > patience; });
  return at_rest;
}

inline bool drains_within(cudaStream_t stream, std::chrono::duration<double> patience) noexcept {
  return ends_within([&] { return cudaStreamQuery(stream); }, patience);
}

/// How long kernels get to exit after their communicator is aborted.
inline constexpr std::chrono::seconds abort_patience{2};

inline void report_abandoned_memory() noexcept {
  print_line(
      "shardstep: a stream is still running after its communicator was aborted, so the buffers "
      "that it may use are left allocated");
}

}  // namespace shardstep::detail
