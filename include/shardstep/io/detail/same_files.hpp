#pragma once

// One path may name different things on different hosts. These make that an error on every rank,
// where it would otherwise give a mixture of two models, or a job that half resumes.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <shardstep/detail/file/file_reader.hpp>
#include <shardstep/detail/file/folders.hpp>
#include <shardstep/io/detail/checksums.hpp>
#include <shardstep/zero/detail/engine/checkpoint_access.hpp>

namespace shardstep::detail {

/// Collective. Each rank's value.
inline std::vector<std::uint64_t> from_each_rank(const checkpoint_access& state,
                                                 std::uint64_t mine) {
  std::vector<std::uint64_t> all;
  state.ranks.communicate([&] { all = gather_values(state.ranks.ranks(), mine); });
  return all;
}

inline bool all_equal(std::span<const std::uint64_t> values) {
  return std::ranges::all_of(values, [&](std::uint64_t each) { return each == values[0]; });
}

/// Collective. What `look` finds at `path` on every rank. Damage that all ranks find is thrown.
///
/// Ranks that differ look again a few times, because another job may have changed the folder
/// between their looks, and because NFS remembers for a while that a name was missing.
inline std::string seen_by_all(const checkpoint_access& state, const std::string& path,
                               function_ref<std::string()> look) {
  for (int tries_left = 3;; --tries_left) {
    std::string seen;
    std::exception_ptr damage;
    state.ranks.all_or_none([&] {
      try {
        seen = look();
      } catch (const damaged_file_error& fault) {
        seen = fault.what();
        damage = std::current_exception();
      }
    });
    const std::vector<std::uint64_t> sums = from_each_rank(state, checksum(seen));
    if (all_equal(sums) || tries_left == 0) {
      state.ranks.all_or_none([&] {
        if (sums[state.rank()] != sums[0]) {
          fail_unshared(path);
        }
        if (damage && all_equal(sums)) {
          std::rethrow_exception(damage);
        }
      });
      return seen;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds{50});
    refresh_folders(path);
  }
}

/// The ranks that read one and the same copy of a file, and so can divide the work of checking it.
class file_readers {
 public:
  /// Collective.
  file_readers(const checkpoint_access& state, const std::string& path) : rank_(state.rank()) {
    std::uint64_t identity = 0;
    state.ranks.all_or_none([&] { identity = file_reader(path).identity(); });
    copies_ = from_each_rank(state, identity);
  }

  [[nodiscard]] bool are_all_ranks() const { return all_equal(copies_); }

  /// This rank's share of `total` items. The shares of each copy's readers cover them all.
  [[nodiscard]] index_range share_of(std::size_t total) const {
    const auto among = [&](std::size_t ranks) {
      return static_cast<std::size_t>(
          std::ranges::count(std::span{copies_}.first(ranks), copies_[rank_]));
    };
    const std::size_t readers = among(copies_.size());
    return {total * among(rank_) / readers, total * (among(rank_) + 1) / readers};
  }

  /// The sum of a value from each rank, over the readers of the copy that `rank` reads.
  [[nodiscard]] std::uint64_t sum_beside(std::size_t rank,
                                         std::span<const std::uint64_t> values) const {
    std::uint64_t sum = 0;
    for (std::size_t other = 0; other < copies_.size(); ++other) {
      sum += copies_[other] == copies_[rank] ? values[other] : 0;
    }
    return sum;
  }

 private:
  std::size_t rank_;
  std::vector<std::uint64_t> copies_;
};

/// Collective. Throws unless the file at `path` has the same bytes for every rank. If there is only
/// one copy this reads nothing. Otherwise each copy is read once, by its readers together.
inline void require_same_contents(const checkpoint_access& state, const std::string& path) {
  const file_readers readers(state, path);
  if (readers.are_all_ranks()) {
    return;
  }
  constexpr std::size_t stretch = std::size_t{16} << 20U;
  std::uint64_t mine = 0;
  state.ranks.all_or_none([&] {
    file_reader file(path);
    const index_range share = readers.share_of(divide_up(file.size(), stretch));
    const auto bytes =
        index_range{share.begin * stretch, share.end * stretch}.clipped_to({0, file.size()});
    stretch_checksums sums(stretch);
    if (!bytes.empty()) {
      file.visit(bytes, bytes.end, [&](std::span<const std::byte> some) { sums.add(some); });
    }
    for (std::size_t number = share.begin; const std::uint64_t sum : sums.finish()) {
      mine += checksum(number++, checksum(sum, 0));  // A sum does not depend on who read what.
    }
  });
  const std::vector<std::uint64_t> all = from_each_rank(state, mine);
  state.ranks.all_or_none([&] {
    if (readers.sum_beside(state.rank(), all) != readers.sum_beside(0, all)) {
      fail_unshared(path);
    }
  });
}

}  // namespace shardstep::detail
