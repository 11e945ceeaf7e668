#pragma once

// The order of calls on which a communicator's ranks have agreed. See "The order of collectives" in
// docs/design-notes.md.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardstep::detail {

/// Remembers which call came after each, by their checksums. It learns only calls that all ranks
/// made, so it is the same on every rank, and all ranks whose call it expects are making one and
/// the same.
///
/// It is a hash table of fixed size with linear probing, so no call displaces another. Once it
/// has `capacity` calls it starts afresh, which only costs comparisons.
class agreed_order {
 public:
  static constexpr std::size_t capacity = 6144;

  [[nodiscard]] bool expects(std::uint64_t call) const {
    const std::optional<link>& known = links_[place_of(latest_)];
    return known && known->next == call;
  }

  void append(std::uint64_t call) {
    if (!links_[place_of(latest_)] && ++size_ > capacity) {
      std::ranges::fill(links_, std::nullopt);
      size_ = 1;
    }
    links_[place_of(latest_)] = link{latest_, call};
    latest_ = call;
  }

 private:
  struct link {
    std::uint64_t call;
    std::uint64_t next;
  };

  /// Where the link from `call` is, or the free place where it would go.
  [[nodiscard]] std::size_t place_of(std::uint64_t call) const {
    std::size_t place = call % places;
    for (;; place = (place + 1) % places) {
      if (const std::optional<link>& there = links_[place]; !there || there->call == call) {
        return place;
      }
    }
  }

  static constexpr std::size_t places = capacity / 3 * 4;

  std::vector<std::optional<link>> links_ = std::vector<std::optional<link>>(places);
  std::size_t size_ = 0;
  std::uint64_t latest_ = 0;
};

}  // namespace shardstep::detail
