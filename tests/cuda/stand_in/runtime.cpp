// The runtime's state, its errors and its devices.

#include "cuda/stand_in/runtime.hpp"

#include <cstdio>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

namespace stand_in {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local std::optional<std::size_t> successes_left;
thread_local std::string_view call_to_fail;
thread_local const char* failed_call = "";

}  // namespace

runtime& state() {
  static auto* const only = new runtime;  // Never destroyed: the streams' threads outlive main.
  return *only;
}

int& current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

bool injected_failure(const char* name) {
  // How often a loop polls depends on timing, so only its first round counts.
  thread_local std::set<std::string_view> polled;
  const std::string_view called = name;
  if (called == call_to_fail) {
    call_to_fail = {};
    failed_call = name;
    return true;
  }
  if (!called.ends_with("Query") && !called.ends_with("GetAsyncError")) {
    polled.clear();
  } else if (!successes_left || !polled.insert(called).second) {
    return false;
  }
  if (!successes_left || (*successes_left)-- > 0) {
    return false;
  }
  successes_left.reset();
  failed_call = name;
  return true;
}

void fail_call_after(std::size_t successes) { successes_left = successes; }

void fail_next_call_of(const char* name) { call_to_fail = name; }

std::string take_failed_call() {
  successes_left.reset();
  return std::exchange(failed_call, "");
}

cudaError_t remember(cudaError_t result) {
  if (result != cudaSuccess && result != cudaErrorNotReady) {
    last_error = result;
  }
  return result;
}

cudaError_t release_call(const std::function<cudaError_t(runtime&)>& body) {
  runtime& cuda = state();
  const std::scoped_lock lock(cuda.mutex);
  return remember(cuda.chosen.driver_error != cudaSuccess ? cuda.chosen.driver_error : body(cuda));
}

cudaError_t call(const char* name, const std::function<cudaError_t(runtime&)>& body) {
  return injected_failure(name) ? remember(cudaErrorUnknown) : release_call(body);
}

void block_on(runtime& cuda, task& pending) {
  cuda.mutex.unlock();
  pending.await();
  cuda.mutex.lock();
}

void reset(const settings& next) {
  runtime& cuda = state();
  const std::scoped_lock lock(cuda.mutex);
  for (cudaStream_t stream : std::list(cuda.streams)) {
    block_on(cuda, *stream->last);
  }
  cuda.chosen = next;
  cuda.random.seed(next.seed);
  cuda.tally = {.device_bytes = cuda.tally.device_bytes,
                .pinned_bytes = cuda.tally.pinned_bytes,
                .streams = cuda.tally.streams,
                .events = cuda.tally.events,
                .communicators = cuda.tally.communicators};
}

counters count() {
  const std::scoped_lock lock(state().mutex);
  return state().tally;
}

settings settings_for_launch() {
  const std::scoped_lock lock(state().mutex);
  settings result = state().chosen;
  result.seed = static_cast<std::uint32_t>(state().random());
  return result;
}

}  // namespace stand_in

using stand_in::call;
using stand_in::runtime;

cudaError_t cudaGetLastError() { return std::exchange(stand_in::last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return stand_in::last_error; }

const char* cudaGetErrorName(cudaError_t error) {
#define SHARDSTEP_TEST_NAME(code) \
  case code:                      \
    return #code
  switch (error) {
    SHARDSTEP_TEST_NAME(cudaSuccess);
    SHARDSTEP_TEST_NAME(cudaErrorInvalidValue);
    SHARDSTEP_TEST_NAME(cudaErrorMemoryAllocation);
    SHARDSTEP_TEST_NAME(cudaErrorInsufficientDriver);
    SHARDSTEP_TEST_NAME(cudaErrorNoDevice);
    SHARDSTEP_TEST_NAME(cudaErrorInvalidDevice);
    SHARDSTEP_TEST_NAME(cudaErrorInvalidConfiguration);
    SHARDSTEP_TEST_NAME(cudaErrorNoKernelImageForDevice);
    SHARDSTEP_TEST_NAME(cudaErrorInvalidResourceHandle);
    SHARDSTEP_TEST_NAME(cudaErrorIllegalState);
    SHARDSTEP_TEST_NAME(cudaErrorNotReady);
    SHARDSTEP_TEST_NAME(cudaErrorNotSupported);
    SHARDSTEP_TEST_NAME(cudaErrorStreamCaptureUnsupported);
    SHARDSTEP_TEST_NAME(cudaErrorStreamCaptureInvalidated);
    default:
      return "cudaErrorUnknown";
  }
#undef SHARDSTEP_TEST_NAME
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return "from the CUDA stand-in"; }

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, [&](runtime& /*cuda*/) {
    *count = stand_in::gpu_count;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return call(__func__, [&](runtime& /*cuda*/) {
    *device = stand_in::current_gpu();
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  return call(__func__, [&](runtime& /*cuda*/) {
    const int length =
        std::snprintf(pciBusId, static_cast<std::size_t>(len), "0000:%02x:00.0", device);
    return length < len ? cudaSuccess : cudaErrorInvalidValue;
  });
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__, [&](runtime& /*cuda*/) {
    if (device < 0 || device >= stand_in::gpu_count) {
      return cudaErrorInvalidDevice;
    }
    stand_in::current_gpu() = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int /*device*/) {
  return call(__func__, [&](runtime& cuda) {
    if (attr != cudaDevAttrPageableMemoryAccess) {
      return cudaErrorNotSupported;
    }
    *value = cuda.chosen.reads_pageable_memory ? 1 : 0;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call(__func__, [](runtime& cuda) {
    ++cuda.tally.host_waits;
    if (const cudaError_t refusal = cuda.refuse_in_capture(); refusal != cudaSuccess) {
      return refusal;
    }
    for (cudaStream_t stream : std::list(cuda.streams)) {
      if (stream->gpu == stand_in::current_gpu()) {
        block_on(cuda, *stream->last);
      }
    }
    return cudaSuccess;
  });
}
