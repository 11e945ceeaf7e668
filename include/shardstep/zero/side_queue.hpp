#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cpu/backend.hpp>
#include <shardstep/memory/draining_resource.hpp>
#include <shardstep/memory/host_memory.hpp>
#include <shardstep/steps/convert.hpp>
#include <shardstep/system/memory_limits.hpp>
#include <shardstep/system/serial_worker.hpp>
#include <shardstep/zero/options.hpp>

namespace shardstep::detail {

struct copy_on_host {
  void operator()(std::span<const std::byte> from, std::span<std::byte> to) const {
    std::copy(from.begin(), from.end(), to.begin());
  }
};

/// A container's use of its communicator's second thread, if there is one.
class side_thread {
 public:
  side_thread(communicator_ref ranks, const zero_options& options)
      : ranks_(ranks),
        overlaps_(options.overlap && (ranks.size() > 1 || options.offload.weights == tier::disk)) {
    if (ranks.size() == 1) {
      thread_ = std::make_shared<serial_worker>();  // There are only files to wait for.
    } else if (serial_worker* found = worker_of(ranks)) {
      thread_ = found->shared_from_this();
    } else if (overlaps_) {
      fail(
          "this communicator cannot work while the caller computes; wrap it in with_overlap, or "
          "set overlap to false");
    }
    if (overlaps_) {
      thread_->start();
    }
  }

  side_thread(const side_thread&) = delete;
  side_thread(side_thread&&) = delete;
  side_thread& operator=(const side_thread&) = delete;
  side_thread& operator=(side_thread&&) = delete;
  ~side_thread() { static_cast<void>(drain()); }

  /// Null if work is done at once, on the calling thread.
  [[nodiscard]] serial_worker* get() const { return overlaps_ ? thread_.get() : nullptr; }

  /// Whether nothing uses the container's memory any more. An exception does not wait out the
  /// timeout for transfers that a stalled rank will never join.
  bool drain() noexcept {
    if (!thread_) {
      return !buffers_abandoned;
    }
    if (std::uncaught_exceptions() > exceptions_at_start_ &&
        !thread_->drains_within(moment_to_unwind)) {
      abort_if_possible(ranks_, "an exception destroyed its optimizer; its own error says why");
    }
    thread_->drain();
    return !buffers_abandoned;
  }

 private:
  communicator_ref ranks_;
  bool overlaps_;
  std::shared_ptr<serial_worker> thread_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// Where a container runs its transfers and sums: beside the caller's own work, the main stream.
/// Containers state every ordering that they rely on.
///
/// This is the contract, and the CPU's version, in which the main stream is the calling thread.
template <class Device>
class side_queue {
 public:
  /// Whether the main stream may still be busy with what the caller queued earlier.
  static constexpr bool main_lags = false;
  /// Whether `tier::host` is other memory than `tier::device`.
  static constexpr bool has_host_tier = false;

  /// `marks` is the number of points, counted from 0, that can be remembered at once.
  side_queue(const Device& main, communicator_ref ranks, const zero_options& options,
             std::size_t marks = 0)
      : main_(main.shared_by(ranks.ranks_in_process())),
        side_(main_),
        ranks_(ranks),
        fixed_(std::make_unique<fixed_parts>(
            ranks, options, options.memory != nullptr ? options.memory : default_memory(main),
            marks)) {
    if (thread() != nullptr) {
      side_.threads = 1;  // The rank's other cores are the caller's.
    }
  }

  [[nodiscard]] const Device& main() const { return main_; }

  /// Runs `work` in this queue's order. It may use `side()` and `ranks()`.
  template <class Work>
  void submit(const Work& work) const {
    if (thread() != nullptr) {
      thread()->post(work);
    } else {
      work();
    }
  }
  [[nodiscard]] const Device& side() const { return side_; }
  [[nodiscard]] communicator_ref ranks() const { return ranks_; }

  /// For submitted work: copies between the device's memory and the host's, and waits for that.
  [[nodiscard]] static copy_on_host copier() { return {}; }

  /// The device's free memory, if that is not the host's.
  [[nodiscard]] static std::optional<memory_limit> free_memory() { return std::nullopt; }

  /// Memory that is never freed while either stream may be using it.
  [[nodiscard]] std::pmr::memory_resource* memory(tier /*where*/ = tier::device) const {
    return &fixed_->memory;
  }

  /// Later work here waits for the main stream's work so far, or up to a mark.
  void follow_main() const {}
  void mark_main(std::size_t /*mark*/) const {}
  void follow_mark(std::size_t /*mark*/) const {}

  /// Later work on the main stream waits for the work here so far, or up to a mark.
  void join_main() const {
    if (thread() != nullptr) {
      thread()->wait();
    }
  }
  void mark_side(std::size_t mark) const {
    if (thread() != nullptr) {
      fixed_->marks[mark] = thread()->posted();
    }
  }
  void join_mark(std::size_t mark) const {
    if (thread() != nullptr) {
      thread()->wait_for(fixed_->marks[mark]);
    }
  }

  // These return when they are done, and with them all earlier work here.

  /// Between any two tiers of memory.
  void copy_now(std::span<const std::byte> from, std::span<std::byte> to) const {
    join_main();
    copy_on_host{}(from, to);
  }
  template <class T>
  void upload(std::span<const float> host, std::span<T> to) const {
    join_main();
    convert(main_, host, to);
  }
  template <class T>
  void download(std::span<const T> from, std::span<float> host) const {
    join_main();
    convert(main_, from, host);
  }
  template <class T>
  [[nodiscard]] squared_norm sum_squares(const span_list<T>& arrays) const {
    join_main();
    return backend<Device>::sum_squares(main_, arrays);
  }

 private:
  /// What others point to, and so must not move.
  struct fixed_parts {
    fixed_parts(communicator_ref ranks, const zero_options& options,
                std::pmr::memory_resource* upstream, std::size_t mark_count)
        : thread(ranks, options), memory(thread, upstream), marks(mark_count) {}

    side_thread thread;
    draining_resource<side_thread> memory;
    std::vector<std::uint64_t> marks;
  };

  [[nodiscard]] serial_worker* thread() const { return fixed_->thread.get(); }

  Device main_;
  Device side_;
  communicator_ref ranks_;
  std::unique_ptr<fixed_parts> fixed_;
};

}  // namespace shardstep::detail
