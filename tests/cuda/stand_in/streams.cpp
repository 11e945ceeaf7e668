// Streams and events.

#include <algorithm>
#include <thread>
#include <utility>

#include "cuda/stand_in/fenced.hpp"
#include "cuda/stand_in/runtime.hpp"

struct CUevent_st {
  stand_in::task* after = nullptr;
  cudaStream_t recorded_on = nullptr;
};

namespace stand_in {
namespace {

thread_local wait_filter dropped_waits;
thread_local std::vector<cudaStream_t> created_here;

void run_stream(task* current) {
  for (current->linked.wait(); current->next != nullptr; current->linked.wait()) {
    current = current->next;
    current->wanted.wait_unordered();
    std::this_thread::sleep_for(current->delay);
    std::exchange(current->work, nullptr)();
    current->finished.raise();
  }
}

void append(runtime& cuda, cudaStream_t stream, std::function<void()> work) {
  task& added = cuda.tasks.emplace_back();
  added.work = std::move(work);
  added.previous = std::exchange(stream->last, &added);
  if (cuda.chosen.timing == pace::random && cuda.random() % 8 == 0) {
    added.delay = std::chrono::microseconds(cuda.random() % 300);
  }
  if (cuda.chosen.timing != pace::lazy || stream->runs_ahead) {
    added.want();
  }
  added.previous->next = &added;
  added.previous->linked.raise();
  if (stream->runs_ahead) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));  // Lets it get there first.
  }
}

/// The default stream waits for every blocking stream of its GPU, and they for it.
void take_turn(runtime& cuda, cudaStream_t stream) {
  cudaStream_t legacy = cuda.default_streams[stream->gpu];
  for (cudaStream_t other : cuda.streams) {
    if (other != stream && other->gpu == stream->gpu && other->blocking && stream->blocking &&
        (stream == legacy || other == legacy)) {
      append(cuda, stream, [earlier = other->last] { earlier->await(); });
    }
  }
}

void wait_for_room(runtime& cuda, cudaStream_t stream) {
  task* oldest = cuda.chosen.queue_depth > 0 ? stream->last : nullptr;
  for (std::size_t k = 1; k < cuda.chosen.queue_depth && oldest != nullptr; ++k) {
    oldest = oldest->previous;
  }
  if (oldest != nullptr) {
    block_on(cuda, *oldest);
  }
}

cudaError_t check_not_capturing(cudaStream_t stream) {
  if (stream->destroyed) {
    return cudaErrorInvalidResourceHandle;
  }
  if (stream->capture != nullptr) {
    stream->capture->invalidated = true;
    return cudaErrorStreamCaptureUnsupported;
  }
  return cudaSuccess;
}

/// Runs `body(cuda, stream)` for a call that a capture cannot hold.
template <class Body>
cudaError_t uncaptured_call(const char* name, cudaStream_t handle, Body body) {
  return call(name, [&](runtime& cuda) {
    cudaStream_t stream = cuda.resolve(handle);
    const cudaError_t refusal = check_not_capturing(stream);
    return refusal != cudaSuccess ? refusal : body(cuda, stream);
  });
}

bool is_dropped(cudaStream_t waiting, cudaEvent_t event) {
  return event->after != nullptr && dropped_waits && dropped_waits(waiting, event->recorded_on);
}

cudaError_t poll(runtime& cuda, task* pending) {
  ++cuda.tally.host_polls;
  if (pending == nullptr || pending->finished.raised()) {
    return cudaSuccess;
  }
  pending->want();
  return cudaErrorNotReady;
}

cudaError_t synchronize(runtime& cuda, task* pending) {
  ++cuda.tally.host_waits;
  if (pending != nullptr) {
    block_on(cuda, *pending);
  }
  return cudaSuccess;
}

}  // namespace

cudaStream_t runtime::create_stream(bool blocking) {
  streams.remove_if([](cudaStream_t old) { return old->destroyed && old->last->finished.peek(); });
  task& start = tasks.emplace_back();
  start.wanted.raise();
  start.finished.raise();
  std::thread(run_stream, &start).detach();
  return streams.emplace_back(&all_streams.emplace_back(
      CUstream_st{.last = &start, .gpu = current_gpu(), .blocking = blocking}));
}

cudaStream_t runtime::resolve(cudaStream_t handle) {
  if (handle != nullptr) {
    return handle;
  }
  cudaStream_t& legacy = default_streams[current_gpu()];
  if (legacy == nullptr) {
    legacy = create_stream(true);
  }
  return legacy;
}

cudaError_t runtime::enqueue(cudaStream_t stream, std::function<void()> work) {
  if (stream->destroyed) {
    return cudaErrorInvalidResourceHandle;
  }
  if (stream->capture == nullptr) {
    work = chosen.fence_device_memory ? fenced::with_access(std::move(work)) : std::move(work);
    wait_for_room(*this, stream);
    take_turn(*this, stream);
    append(*this, stream, std::move(work));
    return cudaSuccess;
  }
  stream->capture->work.push_back(std::move(work));
  return stream->capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t launch_kernel(cudaStream_t stream, std::function<void()> work) {
  return call("cudaLaunchKernel", [&](runtime& cuda) {
    ++cuda.tally.launches;
    cudaStream_t target = cuda.resolve(stream);
    return target->gpu != current_gpu() ? cudaErrorInvalidResourceHandle
                                        : cuda.enqueue(target, std::move(work));
  });
}

void drop_waits(wait_filter filter) { dropped_waits = std::move(filter); }

std::vector<cudaStream_t> streams_of_this_thread() {
  const std::scoped_lock lock(state().mutex);
  std::erase_if(created_here, [](cudaStream_t stream) { return stream->destroyed; });
  return created_here;
}

}  // namespace stand_in

using stand_in::call;
using stand_in::release_call;
using stand_in::runtime;
using stand_in::uncaptured_call;

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return call(__func__, [&](runtime& /*cuda*/) {
    for (const auto& [bound, value] : {std::pair{leastPriority, 0}, {greatestPriority, -5}}) {
      if (bound != nullptr) {
        *bound = value;
      }
    }
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  return call(__func__, [&](runtime& cuda) {
    ++cuda.tally.streams;
    *pStream = cuda.create_stream((flags & cudaStreamNonBlocking) == 0);
    stand_in::created_here.push_back(*pStream);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}

/// Returns at once; queued work still runs.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return release_call([&](runtime& cuda) {
    if (stream == nullptr || std::exchange(stream->destroyed, true)) {
      return cudaErrorInvalidResourceHandle;
    }
    --cuda.tally.streams;
    stream->last->linked.raise();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return uncaptured_call(__func__, stream, [](runtime& cuda, cudaStream_t target) {
    return stand_in::poll(cuda, target->last);
  });
}

/// An injected failure comes after the wait: CUDA's means that the stream's work has ended badly.
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const bool fails = stand_in::injected_failure(__func__);
  return release_call([&](runtime& cuda) {
    cudaStream_t target = cuda.resolve(stream);
    if (const cudaError_t refusal = stand_in::check_not_capturing(target); refusal != cudaSuccess) {
      return refusal;
    }
    stand_in::take_turn(cuda, target);
    stand_in::synchronize(cuda, target->last);
    return fails ? cudaErrorUnknown : cudaSuccess;
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  return call(__func__, [&](runtime& cuda) {
    return cuda.enqueue(cuda.resolve(stream), [=] { fn(userData); });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&](runtime& cuda) {
    ++cuda.tally.events;
    *event = new CUevent_st;
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return release_call([&](runtime& cuda) {
    if (event == nullptr) {
      return cudaErrorInvalidResourceHandle;
    }
    --cuda.tally.events;
    delete event;
    return cudaSuccess;
  });
}

/// Unlike CUDA, this refuses a capturing stream: graphs that fork are not modelled.
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return uncaptured_call(__func__, stream, [&](runtime& cuda, cudaStream_t target) {
    stand_in::take_turn(cuda, target);
    *event = {target->last, stream};
    return cudaSuccess;
  });
}

/// Waits for the event's latest record as of now, and for nothing if it has none.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return uncaptured_call(__func__, stream, [&](runtime& cuda, cudaStream_t target) {
    if (event->after == nullptr) {
      return cudaSuccess;
    }
    if (stand_in::is_dropped(target, event)) {
      target->runs_ahead = true;
      return cudaSuccess;
    }
    stand_in::take_turn(cuda, target);
    stand_in::append(cuda, target, [after = event->after] { after->await(); });
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__, [&](runtime& cuda) {
    return stand_in::is_dropped(nullptr, event) ? cudaSuccess : stand_in::poll(cuda, event->after);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call(__func__, [&](runtime& cuda) { return stand_in::synchronize(cuda, event->after); });
}
