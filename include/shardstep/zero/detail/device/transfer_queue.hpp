#pragma once

// The two streams of a store, and the kernels that run on them. See "The life of a buffer" in
// docs/design-notes.md.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <memory_resource>
#include <span>
#include <utility>
#include <variant>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/cpu/backend.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/system/serial_worker.hpp>
#include <shardstep/zero/detail/geometry/formats.hpp>
#include <shardstep/zero/options.hpp>

namespace shardstep::detail {

/// The caller's own work runs on the compute stream, and a store's transfers run beside it. On a
/// GPU both are CUDA streams. On the CPU they are the calling thread and the communicator's worker.
enum class stream : std::uint8_t { compute, transfer };

using any_span_list = std::variant<span_list<float>, span_list<bf16>, span_list<fp16>>;

/// The arguments of `average_with_norm`.
struct peer_average {
  /// The format of the arrays, and where each starts. They are as long as `to`.
  format type;
  std::span<const void* const> from;
  any_span to;
  bool add;
  /// The elements to average. Those between them are padding.
  const block_sequence& pieces;
  /// Whether to write past the cache.
  bool streaming;
  sum_order order;
};

/// How `average` treats its arrays.
struct averaging {
  /// Whether the result is added to what is there.
  bool add = false;
  sum_order order{};
  /// The array at this index, if there is one, is read from `own` instead.
  std::size_t own_index = SIZE_MAX;
  const std::byte* own = nullptr;
};

/// Nothing orders the two streams but `wait`, so a store states every ordering that it relies on.
class transfer_queue {
 public:
  virtual ~transfer_queue() = default;

  /// Runs `work` in the order of the transfer stream. Only such work may use `run`, `copy` and
  /// the kernels on that stream. Without a worker it runs at once; on a GPU it only queues more.
  template <class Work>
  void submit(const Work& work) {
    if (worker_ != nullptr) {
      worker_->post(work);
    } else {
      work();
    }
  }

  /// Leaves the work that is submitted next to the caller's threads, if the caller soon waits for
  /// it.
  void leave_to_caller() {
    if (worker_ != nullptr) {
      worker_->hold_back(std::chrono::milliseconds{100});
    }
  }

  /// These move the device's memory between ranks; see `transport`.
  void run(const transfer& what) { transport_->run(what, stream_handle_); }
  void start(const transfer& what, std::size_t lane) {
    transport_->start(what, lane, stream_handle_);
  }
  void finish(std::size_t lane) { transport_->finish(lane); }
  [[nodiscard]] std::size_t lanes() const { return transport_->lanes(); }
  [[nodiscard]] agreed_order* order() const {
    return transport_ != nullptr ? transport_->order() : nullptr;
  }

  /// Makes later work on `waiter` wait for all of the other stream's work so far.
  virtual void wait(stream waiter) = 0;
  /// Marks a point in one stream, and makes later work on the other wait for that point only.
  virtual void record(stream where, std::size_t event) = 0;
  virtual void wait(stream waiter, std::size_t event) = 0;
  /// Blocks the calling thread until the transfer stream is idle, or has reached an event.
  virtual void synchronize() = 0;
  virtual void synchronize(std::size_t event) = 0;
  /// Waits for both streams, for a destructor. Returns whether their memory may be freed.
  virtual bool drain() noexcept = 0;

  // Only a GPU has these five. Its streams are cheap, so the bus and the disk get their own.

  /// Another queue beside the same compute stream, which can record so many events.
  [[nodiscard]] virtual std::unique_ptr<transfer_queue> make_side_queue(
      std::size_t /*events*/) const {
    return nullptr;
  }
  /// A blocking copy out of the GPU's memory that is in order with no stream, and that any thread
  /// may make.
  using side_copy = std::function<void(std::span<const std::byte>, std::span<std::byte>)>;
  [[nodiscard]] virtual side_copy make_side_copy() const { return nullptr; }
  /// Makes later work on the transfer stream wait for that of `other` so far, or for its event.
  virtual void follow(const transfer_queue& /*other*/) {}
  virtual void follow(const transfer_queue& /*other*/, std::size_t /*event*/) {}
  /// Runs `work` on another thread, in the order of the transfer stream. It must not throw, nor use
  /// the GPU.
  virtual void call_on_host(const std::function<void()>& work) { work(); }

  /// Memory that is never freed while either stream may be using it.
  [[nodiscard]] virtual std::pmr::memory_resource* memory(tier where) = 0;
  /// Fills such memory with zeros, which also commits its pages.
  virtual void commit(tier where, std::span<std::byte> bytes) = 0;
  /// On the CPU, touches arrays with the threads that a step over them would use. On a NUMA machine
  /// that puts each page beside the thread that will update it.
  virtual void first_touch(const span_list<std::byte>& /*arrays*/) {}

  /// Takes memory and commits it.
  [[nodiscard]] allocation<std::byte> allocate(tier where, std::size_t bytes) {
    allocation<std::byte> made(bytes, memory(where));
    commit(where, made.span());
    return made;
  }

  /// Copies between any two tiers of memory: on the transfer stream, or after it and at once.
  virtual void copy(std::span<const std::byte> from, std::span<std::byte> to) = 0;
  virtual void copy_now(std::span<const std::byte> from, std::span<std::byte> to) = 0;

  virtual void zero(stream where, std::span<std::byte> bytes) = 0;
  /// On the compute stream, sets every bit, which is a NaN in each format.
  virtual void poison(std::span<std::byte> bytes) = 0;
  /// Gives `to` the mean of the arrays of its length that lie end to end in `from`. The two have
  /// one format, or either is fp32.
  virtual void average(stream where, any_span from, any_span to, const averaging& how) = 0;
  /// As `average` on the transfer stream, for arrays anywhere in host memory. It returns the norm
  /// of the result. Only the CPU has it.
  [[nodiscard]] virtual squared_norm average_with_norm(const peer_average& /*task*/) {
    fail("a GPU cannot read other ranks' gradients in place");
  }
  /// Waits for the transfer stream, and then for the sum.
  [[nodiscard]] virtual squared_norm sum_squares(const any_span_list& arrays) = 0;
  [[nodiscard]] squared_norm sum_squares_of(any_span array) {
    return with_element(array.type, [&]<class T>(T /*element*/) {
      span_list<T> alone;
      alone.push_back(bytes_as<T>(array.bytes));
      return sum_squares(any_span_list{std::move(alone)});
    });
  }

  /// These three work in host memory. Conversions round to nearest.
  [[nodiscard]] virtual squared_norm sum_squares_on_host(std::span<const float> values) = 0;
  virtual void narrow(std::span<const float> from, any_span to) = 0;
  virtual void widen(any_span from, std::span<float> to) = 0;

 protected:
  serial_worker* worker_ = nullptr;
  /// Null for a lone rank on a GPU.
  transport* transport_ = nullptr;
  void* stream_handle_ = nullptr;
};

/// The kernels of a queue, from the backends of its device and of its host.
template <class Device, class Host>
class queue_kernels : public transfer_queue {
 public:
  void commit(tier where, std::span<std::byte> bytes) final {
    if (where == tier::device) {
      zero(stream::compute, bytes);
    } else {
      backend<Host>::zero(host_, bytes);
    }
  }

  void zero(stream where, std::span<std::byte> bytes) final {
    backend<Device>::zero(on(where), bytes);
  }

  void average(stream where, any_span from, any_span to, const averaging& how) final {
    const auto run_as = [&]<class From, class To>(From /*element*/, To /*result*/) {
      const stacked_arrays<From> arrays{
          bytes_as<From>(from.bytes).data(),      to.size(), from.size() / to.size(), how.own_index,
          reinterpret_cast<const From*>(how.own), how.order};
      backend<Device>::average(on(where), arrays, bytes_as<To>(to.bytes), how.add);
    };
    with_element(from.type == format::fp32 ? to.type : from.type, [&](auto narrowest) {
      if (from.type == to.type) {
        run_as(narrowest, narrowest);
      } else if (to.type == format::fp32) {
        run_as(narrowest, float{});
      } else {
        run_as(float{}, narrowest);
      }
    });
  }

  [[nodiscard]] squared_norm sum_squares_on_host(std::span<const float> values) final {
    return backend<Host>::sum_squares(host_, values);
  }
  void narrow(std::span<const float> from, any_span to) final {
    with_element(to.type, [&]<class T>(T /*element*/) {
      backend<Host>::convert(host_, from.data(), bytes_as<T>(to.bytes).data(), from.size());
    });
  }
  void widen(any_span from, std::span<float> to) final {
    with_element(from.type, [&]<class T>(T /*element*/) {
      backend<Host>::convert(host_, bytes_as<const T>(from.bytes).data(), to.data(), to.size());
    });
  }

 protected:
  [[nodiscard]] const Device& on(stream where) const {
    return where == stream::compute ? compute_ : transfer_;
  }

  Device compute_;
  Device transfer_;
  Host host_;
};

}  // namespace shardstep::detail
