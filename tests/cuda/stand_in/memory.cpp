// Allocation and copies. Blocks have exactly the size asked for, so that ASan sees overruns.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <memory>
#include <new>
#include <utility>

#include "cuda/stand_in/fenced.hpp"
#include "cuda/stand_in/runtime.hpp"

namespace stand_in {
namespace {

constexpr std::align_val_t alignment{256};
constexpr std::size_t bytes_per_gpu = std::size_t{16} << 30U;

std::size_t& bytes_held(runtime& cuda, cudaMemoryType type) {
  return type == cudaMemoryTypeDevice ? cuda.tally.device_bytes : cuda.tally.pinned_bytes;
}

void release(void* address) {
  if (!fenced::release(address)) {
    ::operator delete(address, alignment);
  }
}

cudaError_t allocate(runtime& cuda, void** address, std::size_t bytes, cudaMemoryType type) {
  const std::size_t limit = type == cudaMemoryTypeDevice
                                ? bytes_per_gpu
                                : std::min(bytes_per_gpu, cuda.chosen.pinned_limit);
  if (bytes > limit || bytes_held(cuda, type) > limit - bytes) {
    return cudaErrorMemoryAllocation;
  }
  ++cuda.tally.allocations;
  bytes_held(cuda, type) += bytes;
  *address = nullptr;
  if (bytes > 0) {
    *address = type == cudaMemoryTypeDevice && cuda.chosen.fence_device_memory
                   ? fenced::allocate(bytes)
                   : std::memset(::operator new(bytes, alignment), garbage, bytes);
    cuda.memory.emplace(static_cast<std::byte*>(*address),
                        memory_block{bytes, type, current_gpu(), {}});
  }
  return cudaSuccess;
}

cudaError_t allocate_now(const char* name, void** address, std::size_t bytes, cudaMemoryType type) {
  return call(name, [&](runtime& cuda) {
    const cudaError_t refusal = cuda.refuse_in_capture();
    return refusal != cudaSuccess ? refusal : allocate(cuda, address, bytes, type);
  });
}

/// CUDA may wait for the GPU here, but does not promise to. This never does.
cudaError_t free_now(void* address, cudaMemoryType type) {
  return release_call([&](runtime& cuda) {
    const auto found = cuda.memory.find(static_cast<std::byte*>(address));
    if (found == cuda.memory.end() || found->second.type != type) {
      return address == nullptr ? cudaSuccess : cudaErrorInvalidValue;
    }
    const memory_block block = std::move(cuda.memory.extract(found).mapped());
    bytes_held(cuda, type) -= block.bytes;
    if (std::ranges::all_of(block.users, [](auto use) { return use.second->finished.peek(); })) {
      release(address);
    } else {
      ++cuda.tally.frees_in_flight;
      static_cast<void>(std::fprintf(stderr, "stand-in: %zu bytes freed in flight\n", block.bytes));
    }
    return cudaSuccess;
  });
}

/// Asynchronous between device memory and device or pinned memory. A pageable source is staged
/// before the call returns; a pageable target, or a copy within the host, blocks.
cudaError_t copy(runtime& cuda, void* to, const void* from, std::size_t bytes,
                 cudaStream_t stream) {
  const runtime::place source = cuda.locate(from);
  const runtime::place target = cuda.locate(to);
  if (bytes == 0 || to == nullptr || from == nullptr ||
      bytes > std::min(source.room, target.room)) {
    return bytes == 0 ? cudaSuccess : cudaErrorInvalidValue;
  }
  if (source.on_device() != target.on_device()) {
    (target.on_device() ? cuda.tally.bytes_to_device : cuda.tally.bytes_to_host) += bytes;
  }
  const bool pageable = source.block == nullptr || target.block == nullptr;
  const bool blocks = !target.on_device() && (pageable || !source.on_device());
  cuda.tally.pageable_copies += pageable ? 1 : 0;
  if (stream->capture != nullptr && (pageable || blocks)) {
    return cuda.refuse_in_capture();
  }

  const route inwards = source.on_device() ? route::between_gpus : route::to_device;
  const route way = target.on_device() ? inwards : route::to_host;
  std::function<void()> work = [=, observe = cuda.chosen.on_copy] {
    if (observe != nullptr) {
      observe(way, bytes);
    }
    std::memcpy(to, from, bytes);
  };
  if (pageable && !blocks) {
    const auto* first = static_cast<const std::byte*>(from);
    work = [to, staged = std::vector(first, first + bytes)] {
      std::memcpy(to, staged.data(), staged.size());
    };
  }
  if (const cudaError_t result = cuda.enqueue(stream, std::move(work)); result != cudaSuccess) {
    return result;
  }
  cuda.note_use(stream, from);
  cuda.note_use(stream, to);
  if (blocks) {
    ++cuda.tally.host_waits;
    block_on(cuda, *stream->last);
  }
  return cudaSuccess;
}

}  // namespace

runtime::place runtime::locate(const void* address) {
  const auto after = memory.upper_bound(static_cast<const std::byte*>(address));
  if (after == memory.begin()) {
    return {};
  }
  auto& [start, block] = *std::prev(after);
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start);
  return offset < block.bytes ? place{&block, block.bytes - offset} : place{};
}

void runtime::note_use(cudaStream_t stream, const void* address) {
  if (memory_block* block = locate(address).block; block != nullptr && stream->capture == nullptr) {
    block->users[stream] = stream->last;
  }
}

}  // namespace stand_in

using stand_in::call;
using stand_in::runtime;

cudaError_t cudaMalloc(void** devPtr, std::size_t size) {
  return stand_in::allocate_now(__func__, devPtr, size, cudaMemoryTypeDevice);
}
cudaError_t cudaHostAlloc(void** pHost, std::size_t size, unsigned /*flags*/) {
  return stand_in::allocate_now(__func__, pHost, size, cudaMemoryTypeHost);
}
cudaError_t cudaMallocHost(void** ptr, std::size_t size) {
  return stand_in::allocate_now(__func__, ptr, size, cudaMemoryTypeHost);
}
cudaError_t cudaFree(void* devPtr) { return stand_in::free_now(devPtr, cudaMemoryTypeDevice); }
cudaError_t cudaFreeHost(void* ptr) { return stand_in::free_now(ptr, cudaMemoryTypeHost); }

cudaError_t cudaMallocAsync(void** devPtr, std::size_t size, cudaStream_t /*hStream*/) {
  return call(__func__, [&](runtime& cuda) {
    return cuda.chosen.has_memory_pools
               ? stand_in::allocate(cuda, devPtr, size, cudaMemoryTypeDevice)
               : cudaErrorNotSupported;
  });
}

cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
  return stand_in::release_call([&](runtime& cuda) {
    const auto block = cuda.memory.extract(static_cast<std::byte*>(devPtr));
    if (!block) {
      return cudaErrorInvalidValue;
    }
    cuda.tally.device_bytes -= block.mapped().bytes;
    // The memory goes with the task, or with the graph that captured it.
    std::shared_ptr<void> owner(devPtr, stand_in::release);
    return cuda.enqueue(cuda.resolve(hStream), [held = std::move(owner)] {});
  });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return call(__func__, [&](runtime& cuda) {
    *total = stand_in::bytes_per_gpu;
    *free = *total - std::min(*total, cuda.tally.device_bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return call(__func__, [&](runtime& cuda) {
    const stand_in::memory_block* block = cuda.locate(ptr).block;
    *attributes = {};
    attributes->type = block != nullptr ? block->type : cudaMemoryTypeUnregistered;
    attributes->device = block != nullptr ? block->gpu : cudaInvalidDeviceId;
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, std::size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call(__func__, [&](runtime& cuda) {
    return stand_in::copy(cuda, dst, src, count, cuda.resolve(stream));
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind) {
  const cudaError_t result = cudaMemcpyAsync(dst, src, count, kind, nullptr);
  return result != cudaSuccess ? result : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, std::size_t count, cudaStream_t stream) {
  return call(__func__, [&](runtime& cuda) {
    const runtime::place target = cuda.locate(devPtr);
    if (count == 0 || target.block == nullptr || count > target.room) {
      return count == 0 ? cudaSuccess : cudaErrorInvalidValue;
    }
    cudaStream_t queue = cuda.resolve(stream);
    const cudaError_t result = cuda.enqueue(queue, [=] { std::memset(devPtr, value, count); });
    cuda.note_use(queue, devPtr);
    return result;
  });
}

cudaError_t cudaMemset(void* devPtr, int value, std::size_t count) {
  return cudaMemsetAsync(devPtr, value, count, nullptr);
}
