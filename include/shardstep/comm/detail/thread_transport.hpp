#pragma once

// The transport between thread ranks, for host memory.

#include <cstddef>

#include <shardstep/comm/detail/agreed_order.hpp>
#include <shardstep/comm/detail/rendezvous.hpp>
#include <shardstep/comm/detail/transport.hpp>
#include <shardstep/comm/single.hpp>

namespace shardstep::detail {

/// What a rank brings to the meeting for a transfer, at which the others may read `data`.
inline rendezvous::offer offer_for(const transfer& what, const void* data) {
  return {{what.name(), what.runs * what.bytes, what.stride},
          static_cast<const std::byte*>(data),
          true};
}

/// All teams meet at once, and each rank copies from the members of its own.
class thread_transport final : public transport {
 public:
  explicit thread_transport(rendezvous& place) : place_(&place) {}

  void run(const transfer& what, void* /*stream*/) override {
    if (!what.scattered.empty()) {
      run_scattered(what);
      return;
    }
    place_->meet(what.among.rank, offer_for(what, what.from), [&](auto offers) {
      for (std::size_t place = 0; place < what.among.size; ++place) {
        what.for_each_run(place, [&](std::size_t offset, std::byte* to) {
          copy_bytes(offers[what.among.member(place)].data + offset, {to, what.bytes});
        });
      }
    });
  }

  [[nodiscard]] agreed_order* order() override { return &order_; }

 private:
  /// Each rank offers the addresses of its slots.
  void run_scattered(const transfer& what) {
    const std::size_t self = what.among.index();
    place_->meet(what.among.rank, offer_for(what, &what.scattered), [&](auto offers) {
      for (std::size_t place = 0; place < what.among.size; ++place) {
        const auto& its =
            *reinterpret_cast<const scattered_slots*>(offers[what.among.member(place)].data);
        if (place != self) {
          what.kind == collective::all_gather
              ? copy_bytes(its[place], {what.scattered[place], what.bytes})
              : copy_bytes(its[self], {what.target(place, 0), what.bytes});
        }
      }
    });
  }

  rendezvous* place_;
  agreed_order order_;
};

}  // namespace shardstep::detail
