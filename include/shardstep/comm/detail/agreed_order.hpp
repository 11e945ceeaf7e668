#pragma once

// The order of calls on which a communicator's ranks have agreed. See "The order of collectives" in
// docs/design-notes.md.

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shardstep::detail {

/// Remembers which call came after each, by their checksums. It learns only calls that all ranks
/// made, so it is the same on every rank, and all ranks whose call it expects are making one and
/// the same. Two calls that share an entry only cost a comparison.
class agreed_order {
 public:
  [[nodiscard]] bool expects(std::uint64_t call) const { return next_[latest_ % entries] == call; }

  void append(std::uint64_t call) {
    next_[latest_ % entries] = call;
    latest_ = call;
  }

 private:
  static constexpr std::size_t entries = std::size_t{1} << 14U;

  std::vector<std::uint64_t> next_ = std::vector<std::uint64_t>(entries);
  std::uint64_t latest_ = 0;
};

}  // namespace shardstep::detail
