#pragma once

// A wrapper that gives any communicator the second thread that overlap needs.

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/system/home_process.hpp>

namespace shardstep {

/// Lets a communicator of your own work while the caller computes. Use only this object from then
/// on: it calls `inner` from either of two threads, one call at a time.
class with_overlap {
 public:
  /// Borrows `inner`, which must outlive this object.
  explicit with_overlap(communicator_ref inner);
  with_overlap(const with_overlap&) = delete;
  with_overlap& operator=(const with_overlap&) = delete;
  /// Finishes the transfers that are still queued.
  ~with_overlap();

  /// These are the same as `inner`'s.
  [[nodiscard]] int rank() const { return inner_.rank(); }
  [[nodiscard]] int size() const { return inner_.size(); }
  [[nodiscard]] int ranks_in_process() const { return inner_.ranks_in_process(); }

  /// Each collective waits for the transfers that were queued before it, and then calls `inner`'s.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    take_turn().all_gather(mine, all);
  }
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    take_turn().all_to_all(from, stride, to);
  }
  void broadcast(std::span<std::byte> bytes, int root) { take_turn().broadcast(bytes, root); }

  /// Calls `inner`'s `abort` if it has one, and otherwise does nothing.
  void abort(std::string_view reason) { abort_if_possible(inner_, reason); }

 private:
  friend detail::serial_worker& serial_worker_of(with_overlap& ranks) { return *ranks.worker_; }

  /// Returns `inner` once the queued transfers have finished with it.
  communicator_ref take_turn();

  communicator_ref inner_;
  std::shared_ptr<detail::serial_worker> worker_;
  detail::home_process home_;
};

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_THREADS)
#include <shardstep/comm/detail/threads.ipp>
#endif
