#pragma once

// Which units the caller holds handles to. See "The life of a buffer" in docs/design-notes.md.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/core/error.hpp>
#include <shardstep/zero/partition.hpp>

namespace shardstep::detail {

/// A handle's claim on a unit's memory. It lasts for as long as any handle shares it, so a handle
/// gives it up just by being destroyed, even after the optimizer has been.
struct lease {
  partition split;
  /// Its place in the `lease_table`.
  std::size_t index;
  unit_id unit{};
  /// Where each of the unit's tensors starts. Nothing is assumed about the space between them.
  std::vector<std::byte*> tensors{};
  /// Which of them the caller has said have no gradient.
  std::vector<bool> unused{};
  /// The optimizer is gone, and the memory with it.
  bool orphaned = false;
};

using lease_ptr = std::shared_ptr<lease>;

/// A fixed set of leases, so that taking one allocates nothing.
class lease_table {
 public:
  /// At most `limit` leases are held at once, and `spares` more stand by. With `take_turns`
  /// they go in rotation, so that the buffer that is filled next is not one that is still being
  /// sent.
  lease_table(const partition& split, int limit, std::size_t spares = 0, bool take_turns = false)
      : limit_(static_cast<std::size_t>(limit)), take_turns_(take_turns) {
    std::size_t most_tensors = 0;
    for (const unit_id unit : split.layout().units()) {
      most_tensors = std::max(most_tensors, split.layout().unit(unit).tensors.size());
    }
    for (std::size_t i = 0; i < std::min(limit_ + spares, split.layout().units().size()); ++i) {
      leases_.push_back(std::make_shared<lease>(lease{
          split, i, {}, std::vector<std::byte*>(most_tensors), std::vector<bool>(most_tensors)}));
    }
  }

  lease_table(const lease_table&) = delete;
  lease_table& operator=(const lease_table&) = delete;
  ~lease_table() {
    for (const lease_ptr& each : leases_) {
      each->orphaned = true;
    }
  }

  [[nodiscard]] std::size_t limit() const { return limit_; }

  /// The lease that is held on `unit`, or null.
  [[nodiscard]] lease_ptr find(unit_id unit) const {
    for (const lease_ptr& each : leases_) {
      if (is_held(each) && each->unit == unit) {
        return each;
      }
    }
    return nullptr;
  }

  /// A new lease on `unit`, or null at the limit.
  [[nodiscard]] lease_ptr take(unit_id unit) {
    if (std::cmp_equal(std::ranges::count_if(leases_, is_held), std::min(limit_, leases_.size()))) {
      return nullptr;
    }
    last_taken_ = take_turns_ ? last_taken_ : leases_.size() - 1;
    do {
      last_taken_ = (last_taken_ + 1) % leases_.size();
    } while (is_held(leases_[last_taken_]));
    leases_[last_taken_]->unit = unit;
    leases_[last_taken_]->unused.assign(leases_[last_taken_]->unused.size(), false);
    return leases_[last_taken_];
  }

  [[nodiscard]] bool is_free(std::size_t index) const { return !is_held(leases_[index]); }
  [[nodiscard]] bool idle() const { return std::ranges::none_of(leases_, is_held); }

  /// The names of the units that are held, for an error message.
  [[nodiscard]] std::string holders() const {
    std::string names;
    for (const lease_ptr& each : leases_) {
      if (is_held(each)) {
        names +=
            concat(names.empty() ? "'" : ", '", each->split.layout().unit(each->unit).name, "'");
      }
    }
    return names;
  }

 private:
  static bool is_held(const lease_ptr& candidate) { return candidate.use_count() > 1; }

  std::vector<lease_ptr> leases_;
  std::size_t limit_;
  bool take_turns_;
  std::size_t last_taken_ = 0;
};

}  // namespace shardstep::detail
