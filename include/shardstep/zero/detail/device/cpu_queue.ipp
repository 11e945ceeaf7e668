#pragma once

// The CPU's transfer queue. The compute stream is the calling thread, so it is always up to date,
// and only the transfer stream is ever waited for.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/plain_transport.hpp>
#include <shardstep/memory/draining_resource.hpp>
#include <shardstep/memory/host_memory.hpp>
#include <shardstep/zero/detail/device/transfer_queue.hpp>
#include <shardstep/zero/detail/engine/setup.hpp>

namespace shardstep::detail {

template <class Cpu>
class cpu_queue final : public queue_kernels<Cpu, Cpu> {
 public:
  cpu_queue(const Cpu& device, communicator_ref ranks, const zero_options& options,
            std::size_t events)
      : ranks_(ranks),
        events_(events),
        memory_(*this, options.memory != nullptr ? options.memory : default_memory(device)) {
    this->compute_ = this->transfer_ = this->host_ = device.shared_by(ranks.ranks_in_process());
    this->transport_ = host_transport_of(ranks);
    if (this->transport_ == nullptr) {
      this->transport_ = &plain_.emplace(ranks, options.replicas > 1);
    }
    if (ranks.size() == 1) {
      shared_worker_ =
          std::make_shared<serial_worker>();  // A lone rank has only files to wait for.
    } else if (serial_worker* found = worker_of(ranks)) {
      shared_worker_ = found->shared_from_this();
    }
    if (options.overlap && (ranks.size() > 1 || options.offload.weights == tier::disk)) {
      if (!shared_worker_) {
        fail(
            "this communicator cannot work while the caller computes; wrap it in with_overlap, or "
            "set overlap to false");
      }
      shared_worker_->start();
      this->worker_ = shared_worker_.get();
      this->transfer_.threads = 1;  // The rank's other cores are the caller's.
    }
  }

  void wait(stream waiter) override {
    if (waiter == stream::compute) {
      synchronize();
    }
  }
  void record(stream where, std::size_t event) override {
    if (where == stream::transfer && this->worker_ != nullptr) {
      events_[event] = this->worker_->posted();
    }
  }
  void wait(stream waiter, std::size_t event) override {
    if (waiter == stream::compute) {
      synchronize(event);
    }
  }
  void synchronize() override {
    if (this->worker_ != nullptr) {
      this->worker_->wait();
    }
  }
  void synchronize(std::size_t event) override {
    if (this->worker_ != nullptr) {
      this->worker_->wait_for(events_[event]);
    }
  }

  /// An exception does not wait out the timeout for a transfer that a stalled rank will never join.
  bool drain() noexcept override {
    if (shared_worker_) {
      if (std::uncaught_exceptions() > exceptions_at_start_ &&
          !shared_worker_->drains_within(moment_to_unwind)) {
        abort_if_possible(ranks_, "an exception destroyed its optimizer; its own error says why");
      }
      shared_worker_->drain();
    }
    return !buffers_abandoned;
  }

  [[nodiscard]] std::pmr::memory_resource* memory(tier /*where*/) override { return &memory_; }
  void first_touch(const span_list<std::byte>& arrays) override {
    backend<Cpu>::zero(this->compute_, arrays);
  }

  void poison(std::span<std::byte> bytes) override { std::ranges::fill(bytes, std::byte{0xff}); }

  void copy(std::span<const std::byte> from, std::span<std::byte> to) override {
    std::copy(from.begin(), from.end(), to.begin());
  }
  void copy_now(std::span<const std::byte> from, std::span<std::byte> to) override {
    synchronize();
    copy(from, to);
  }

  [[nodiscard]] squared_norm average_with_norm(const peer_average& task) override {
    // A caller that runs this while it waits has no other use for its cores.
    const bool is_beside_caller = this->worker_ != nullptr && this->worker_->is_this_thread();
    return with_element(task.type, [&]<class T>(T /*element*/) {
      const auto into = [&]<class To>(std::span<To> to) {
        return backend<Cpu>::average_with_norm(
            is_beside_caller ? this->transfer_ : this->compute_,
            average_task<T, To>{{task.from.data(), task.from.size(), task.order},
                                to.data(),
                                task.add,
                                task.streaming},
            task.pieces);
      };
      return task.to.type == format::fp32 ? into(bytes_as<float>(task.to.bytes))
                                          : into(bytes_as<T>(task.to.bytes));
    });
  }

  [[nodiscard]] squared_norm sum_squares(const any_span_list& arrays) override {
    synchronize();
    return std::visit(
        [&](const auto& list) { return backend<Cpu>::sum_squares(this->compute_, list); }, arrays);
  }

 private:
  communicator_ref ranks_;
  std::optional<plain_transport> plain_;
  std::shared_ptr<serial_worker> shared_worker_;
  /// For each event, how many tasks had been posted when it was recorded.
  std::vector<std::uint64_t> events_;
  draining_resource<transfer_queue> memory_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

template <class Cpu>
device_ops make_cpu_ops(const Cpu& device) {
  return {[device](const engine_setup& setup, std::size_t events) {
    return std::make_unique<cpu_queue<Cpu>>(device, setup.ranks, setup.options, events);
  }};
}

}  // namespace shardstep::detail
