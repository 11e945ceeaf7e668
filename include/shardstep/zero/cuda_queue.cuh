#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/thread_transport.cuh>
#include <shardstep/cuda/backend.cuh>
#include <shardstep/cuda/stream.cuh>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/memory/draining_resource.hpp>
#include <shardstep/zero/side_queue.hpp>

namespace shardstep::detail {

/// A side stream, and the transport whose collectives it runs. As a `communicator` it only queues.
class side_stream {
 public:
  side_stream(cudaStream_t main, communicator_ref ranks)
      : main_(main), ranks_(ranks), transport_(transport_of(ranks)) {
    if (transport_ == nullptr && threads_of(ranks) != nullptr) {
      transport_ = &among_threads_.emplace(*threads_of(ranks), ranks.rank());
    }
    if (transport_ == nullptr && ranks.size() > 1) {
      fail("this communicator cannot move GPU memory; use nccl_communicator or thread ranks");
    }
  }

  side_stream(const side_stream&) = delete;
  side_stream(side_stream&&) = delete;
  side_stream& operator=(const side_stream&) = delete;
  side_stream& operator=(side_stream&&) = delete;
  ~side_stream() { static_cast<void>(drain()); }

  [[nodiscard]] cudaStream_t get() const { return stream_.get(); }
  [[nodiscard]] int rank() const { return ranks_.rank(); }
  [[nodiscard]] int size() const { return ranks_.size(); }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    transport_->queue_all_gather(mine, all, get());
  }
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    transport_->queue_all_to_all(from, stride, to, get());
  }
  [[noreturn]] static void broadcast(std::span<std::byte> /*bytes*/, int /*root*/) {
    fail("GPU memory is never broadcast");
  }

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
      wait_until([&] { return cudaStreamQuery(main_); });
    } catch (const error&) {
      stuck_ = !comes_to_rest(get(), abort_patience) || !comes_to_rest(main_, abort_patience);
    }
    if (stuck_) {
      report_abandoned_memory();
    }
    return !stuck_;
  }

 private:
  cudaStream_t main_;
  communicator_ref ranks_;
  owned_stream stream_;
  std::optional<thread_transport> among_threads_;
  device_transport* transport_;
  bool stuck_ = false;
};

/// See the primary template for the contract.
template <>
class side_queue<cuda> {
 public:
  static constexpr bool main_lags = true;
  static constexpr bool has_host_tier = true;

  side_queue(const cuda& main, communicator_ref ranks, const zero_options& options,
             std::size_t marks = 0)
      : main_(main), marks_(marks), fixed_(std::make_unique<fixed_parts>(main, ranks, options)) {}

  // No assignment: it would replace the memory resources before the buffers that came from them.
  side_queue(side_queue&&) noexcept = default;
  side_queue(const side_queue&) = delete;
  side_queue& operator=(side_queue&&) = delete;
  side_queue& operator=(const side_queue&) = delete;
  ~side_queue() = default;

  [[nodiscard]] const cuda& main() const { return main_; }
  /// Runs `work` now, since all that it does on `side()` and `ranks()` is queued.
  template <class Work>
  void submit(const Work& work) const {
    work();
  }
  [[nodiscard]] cuda side() const { return {stream()}; }
  [[nodiscard]] communicator_ref ranks() const { return fixed_->stream; }
  [[nodiscard]] auto copier() const {
    return [side = &fixed_->stream](auto from, auto to) {
      copy_async(side->get(), from.data(), to.data(), to.size());
      side->wait();
    };
  }

  [[nodiscard]] static std::optional<memory_limit> free_memory() {
    int gpu = 0;
    std::array<char, 32> address{};
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaGetDevice(&gpu), "cudaGetDevice");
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

  [[nodiscard]] std::pmr::memory_resource* memory(tier where = tier::device) const {
    return where == tier::host ? &fixed_->pinned : &fixed_->device;
  }

  void follow_main() const { order(main_.stream, stream()); }
  void mark_main(std::size_t mark) const { marks_[mark].record(main_.stream); }
  void follow_mark(std::size_t mark) const { marks_[mark].hold(stream()); }

  void join_main() const { order(stream(), main_.stream); }
  void mark_side(std::size_t mark) const { marks_[mark].record(stream()); }
  void join_mark(std::size_t mark) const { marks_[mark].hold(main_.stream); }

  /// Blocks the host until a mark is reached.
  void wait_for_mark(std::size_t mark) const {
    fixed_->stream.wait_until([&] { return marks_[mark].query(); });
  }

  /// Queues a copy between tiers.
  template <class T>
  void copy(std::span<const T> from, std::span<T> to) const {
    copy_async(stream(), from.data(), to.data(), to.size());
  }

  void copy_now(std::span<const std::byte> from, std::span<std::byte> to) const {
    fixed_->stream.wait();  // See `through_host`.
    detail::copy_now(stream(), from.data(), to.data(), to.size());
  }

  template <class T>
  void upload(std::span<const float> host, std::span<T> to) const {
    through_host<T>(to.size(), [&](std::size_t first, std::span<T> staged) {
      std::transform(host.data() + first, host.data() + first + staged.size(), staged.begin(),
                     [](float value) { return static_cast<T>(value); });
      detail::copy_now(stream(), staged.data(), to.data() + first, staged.size());
    });
  }

  template <class T>
  void download(std::span<const T> from, std::span<float> host) const {
    through_host<T>(from.size(), [&](std::size_t first, std::span<T> staged) {
      detail::copy_now(stream(), from.data() + first, staged.data(), staged.size());
      std::transform(staged.begin(), staged.end(), host.data() + first,
                     [](T value) { return static_cast<float>(value); });
    });
  }

  template <class T>
  [[nodiscard]] squared_norm sum_squares(const span_list<T>& arrays) const {
    exact_sum* total = fixed_->total.data();
    check_cuda(cudaMemsetAsync(total, 0, sizeof(exact_sum), stream()), "cudaMemsetAsync");
    arrays.for_each_in({}, [&](std::span<T> array) {
      launch_norm<T>(stream(), one_tensor<const T*>::of(array.data(), array.size()), total);
    });
    fixed_->stream.wait();
    exact_sum sum;
    detail::copy_now(stream(), total, &sum, 1);
    return squared_norm(sum);
  }

 private:
  /// What others point to, and so must not move.
  struct fixed_parts {
    fixed_parts(const cuda& main, communicator_ref ranks, const zero_options& options)
        : stream(main.stream, ranks),
          device(stream, options.memory != nullptr ? options.memory : default_memory(main)),
          pinned(stream, &pinned_if_possible()),
          total(1, &device) {}

    side_stream stream;
    draining_resource<side_stream> device;
    draining_resource<side_stream> pinned;
    allocation<exact_sum> total;
  };

  [[nodiscard]] cudaStream_t stream() const { return fixed_->stream.get(); }

  void order(cudaStream_t earlier, cudaStream_t later) const {
    handover_.record(earlier);
    handover_.hold(later);
  }

  /// A copy to or from pageable memory blocks with no deadline, so the queue is emptied first.
  template <class T, class Copy>
  void through_host(std::size_t size, Copy copy_chunk) const {
    fixed_->stream.wait();
    std::vector<T> staged(std::min(size, std::size_t{1} << 18U));
    for (std::size_t first = 0; first < size; first += staged.size()) {
      copy_chunk(first, std::span{staged}.first(std::min(staged.size(), size - first)));
    }
  }

  cuda main_;
  event handover_;
  std::vector<event> marks_;
  std::unique_ptr<fixed_parts> fixed_;
};

}  // namespace shardstep::detail
