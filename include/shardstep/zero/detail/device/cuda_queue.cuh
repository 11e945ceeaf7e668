#pragma once

// A GPU's transfer queue: a stream of its own beside the caller's, and events between the two.

#include <array>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/thread_gpu_transport.cuh>
#include <shardstep/cuda/backend.cuh>
#include <shardstep/cuda/hooks.cuh>
#include <shardstep/cuda/stream.cuh>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/memory/draining_resource.hpp>
#include <shardstep/system/memory_limits.hpp>
#include <shardstep/zero/detail/device/transfer_queue.hpp>
#include <shardstep/zero/detail/engine/setup.hpp>

namespace shardstep::detail {

/// A CUDA stream, and the transport whose collectives run on it.
class transfer_stream {
 public:
  transfer_stream(cudaStream_t compute, communicator_ref ranks)
      : compute_(compute), transport_(gpu_transport_of(ranks)) {
    if (transport_ == nullptr && threads_of(ranks) != nullptr) {
      transport_ = &among_threads_.emplace(ranks);
    }
    if (transport_ == nullptr && ranks.size() > 1) {
      fail("this communicator cannot move GPU memory; use nccl_communicator or thread ranks");
    }
  }

  transfer_stream(const transfer_stream&) = delete;
  transfer_stream& operator=(const transfer_stream&) = delete;
  ~transfer_stream() { static_cast<void>(drain()); }

  [[nodiscard]] cudaStream_t get() const { return stream_.get(); }
  [[nodiscard]] transport* between_ranks() const { return transport_; }

  /// Blocks the host until `query()` succeeds, or the transport fails or runs out of time.
  template <class Query>
  void wait_until(Query query) const {
    const auto check = [&](std::chrono::duration<double> waited) {
      if (transport_ != nullptr) {
        transport_->check_progress(waited);
      }
    };
    poll([&] { return is_done(query()); }, check);
    check({});  // A collective that failed can still let its stream finish.
  }

  void wait() const {
    wait_until([&] { return cudaStreamQuery(get()); });
  }

  /// Whether both streams are at rest, so that memory may be freed.
  bool drain() noexcept {
    if (stuck_) {
      return false;
    }
    try {
      wait();
      wait_until([&] { return cudaStreamQuery(compute_); });
    } catch (const error&) {
      stuck_ = !drains_within(get(), abort_patience) || !drains_within(compute_, abort_patience);
    }
    if (stuck_) {
      report_abandoned_memory();
    }
    return !stuck_;
  }

 private:
  cudaStream_t compute_;
  owned_stream stream_;
  std::optional<thread_gpu_transport> among_threads_;
  transport* transport_;
  bool stuck_ = false;
};

/// `Cuda` is always `cuda`. It is a template so that only a file that builds an optimizer compiles
/// its kernels.
template <class Cuda>
class cuda_queue final : public queue_kernels<Cuda, cpu<isa::scalar>> {
 public:
  cuda_queue(const Cuda& device, communicator_ref ranks, std::pmr::memory_resource* memory,
             std::size_t events)
      : ranks_(ranks),
        upstream_(memory != nullptr ? memory : default_memory(device)),
        events_(events),
        stream_(device.stream, ranks),
        device_memory_(stream_, upstream_),
        pinned_memory_(stream_, &pinned_if_possible()),
        total_(1, &device_memory_) {
    check_reachable(total_.data());
    this->compute_ = device;
    this->transfer_ = {stream_.get()};
    this->transport_ = stream_.between_ranks();
    this->stream_handle_ = stream_.get();
  }

  void wait(stream waiter) override {
    handover_.record(
        this->on(waiter == stream::compute ? stream::transfer : stream::compute).stream);
    handover_.hold(this->on(waiter).stream);
  }
  void record(stream where, std::size_t event) override {
    events_[event].record(this->on(where).stream);
  }
  void wait(stream waiter, std::size_t event) override {
    events_[event].hold(this->on(waiter).stream);
  }
  void synchronize() override { stream_.wait(); }
  void synchronize(std::size_t event) override {
    stream_.wait_until([&] { return events_[event].query(); });
  }
  bool drain() noexcept override { return stream_.drain(); }

  [[nodiscard]] std::unique_ptr<transfer_queue> make_side_queue(std::size_t events) const override {
    return std::make_unique<cuda_queue>(this->compute_, ranks_, upstream_, events);
  }
  [[nodiscard]] transfer_queue::side_copy make_side_copy() const override {
    return [own = std::make_shared<owned_stream>(), gpu = current_gpu()](
               std::span<const std::byte> from, std::span<std::byte> to) {
      const gpu_scope here(cuda_hooks, gpu);
      detail::copy_now(own->get(), from.data(), to.data(), to.size());
    };
  }
  void follow(const transfer_queue& other) override {
    handover_.record(static_cast<const cuda_queue&>(other).stream_.get());
    handover_.hold(stream_.get());
  }
  void follow(const transfer_queue& other, std::size_t event) override {
    static_cast<const cuda_queue&>(other).events_[event].hold(stream_.get());
  }

  /// CUDA may read pageable memory as soon as a copy is queued, so whatever fills such memory has
  /// to run before this returns.
  void call_on_host(const std::function<void()>& work) override {
    if (!pinned_if_possible().is_all_pinned()) {
      synchronize();
      work();
      return;
    }
    using task = std::function<void()>;
    auto queued = std::make_unique<task>(work);
    const auto run_once = [](void* given) {
      (*std::unique_ptr<task>(static_cast<task*>(given)))();
    };
    check_cuda(cudaLaunchHostFunc(stream_.get(), run_once, queued.get()), "cudaLaunchHostFunc");
    std::ignore = queued.release();  // `run_once` frees it.
  }

  [[nodiscard]] std::pmr::memory_resource* memory(tier where) override {
    return where == tier::host ? &pinned_memory_ : &device_memory_;
  }

  void poison(std::span<std::byte> bytes) override {
    if (!bytes.empty()) {
      check_cuda(cudaMemsetAsync(bytes.data(), 0xff, bytes.size(), this->compute_.stream),
                 "cudaMemsetAsync");
    }
  }

  void copy(std::span<const std::byte> from, std::span<std::byte> to) override {
    copy_async(stream_.get(), from.data(), to.data(), to.size());
  }
  /// A copy to or from pageable memory blocks with no deadline, so the stream is emptied first.
  void copy_now(std::span<const std::byte> from, std::span<std::byte> to) override {
    synchronize();
    detail::copy_now(stream_.get(), from.data(), to.data(), to.size());
  }

  [[nodiscard]] squared_norm sum_squares(const any_span_list& arrays) override {
    check_cuda(cudaMemsetAsync(total_.data(), 0, sizeof(exact_sum), stream_.get()),
               "cudaMemsetAsync");
    std::visit([&](const auto& list) { launch_norms(list); }, arrays);
    exact_sum sum;
    copy_now(as_bytes(total_.span()), as_writable_bytes(std::span{&sum, 1}));
    return squared_norm(sum);
  }

 private:
  template <class T>
  void launch_norms(const span_list<T>& arrays) {
    arrays.for_each_in({}, [&](std::span<T> array) {
      launch_norm<T>(stream_.get(), one_tensor<const T*>::of(array.data(), array.size()),
                     total_.data());
    });
  }

  communicator_ref ranks_;
  std::pmr::memory_resource* upstream_;
  detail::event handover_;
  std::vector<detail::event> events_;
  transfer_stream stream_;
  draining_resource<transfer_stream> device_memory_;
  draining_resource<transfer_stream> pinned_memory_;
  allocation<exact_sum> total_;
};

/// The free memory of the calling thread's current GPU.
inline memory_limit free_gpu_memory() {
  const int gpu = current_gpu();
  std::array<char, 32> address{};
  std::size_t free = 0;
  std::size_t total = 0;
  // Processes may number one GPU differently.
  check_cuda(cudaDeviceGetPCIBusId(address.data(), static_cast<int>(address.size()), gpu),
             "cudaDeviceGetPCIBusId");
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  // The slices of a partitioned GPU have one address, and each its own memory.
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  const bool is_slice = visible != nullptr && std::string_view(visible).starts_with("MIG-");
  return memory_limit{resource::gpu_memory,
                      concat("the free memory of GPU ", gpu, " (", address.data(), ")"), free, 1,
                      concat("GPU ", address.data(), is_slice ? visible : "")};
}

template <std::same_as<cuda> Cuda>
struct zero_backend<Cuda> {
  static device_ops ops(const Cuda& device) {
    return {[device](const engine_setup& setup, std::size_t events) {
              return std::make_unique<cuda_queue<Cuda>>(device, setup.ranks, setup.options.memory,
                                                        events);
            },
            free_gpu_memory, cuda_hooks, current_gpu()};
  }
};

}  // namespace shardstep::detail
