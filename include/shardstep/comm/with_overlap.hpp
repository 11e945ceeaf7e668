#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep {

/// Lets a communicator of your own work while the caller computes. Use only this object from then
/// on: it borrows `inner`, and calls it from either of two threads, one call at a time.
class with_overlap {
 public:
  explicit with_overlap(communicator_ref inner) : inner_(inner) {}

  with_overlap(const with_overlap&) = delete;
  with_overlap(with_overlap&&) = delete;
  with_overlap& operator=(const with_overlap&) = delete;
  with_overlap& operator=(with_overlap&&) = delete;
  ~with_overlap() { worker_->stop(); }

  [[nodiscard]] int rank() const { return inner_.rank(); }
  [[nodiscard]] int size() const { return inner_.size(); }
  [[nodiscard]] int ranks_in_process() const { return inner_.ranks_in_process(); }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    worker_->wait();
    inner_.all_gather(mine, all);
  }
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    worker_->wait();
    inner_.all_to_all(from, stride, to);
  }
  void broadcast(std::span<std::byte> bytes, int root) {
    worker_->wait();
    inner_.broadcast(bytes, root);
  }
  void abort(std::string_view reason) { abort_if_possible(inner_, reason); }

  friend detail::serial_worker& serial_worker_of(with_overlap& ranks) { return *ranks.worker_; }

 private:
  communicator_ref inner_;
  std::shared_ptr<detail::serial_worker> worker_ = std::make_shared<detail::serial_worker>();
};

}  // namespace shardstep
