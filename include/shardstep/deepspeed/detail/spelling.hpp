#pragma once

// Finds names that look like a mistyped one, for "did you mean ...?" in messages.

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

namespace shardstep::detail {

/// The fewest insertions, deletions and replacements that turn `from` into `to`.
inline std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

/// Whether `typed` is near enough to `name` to be a slip for it.
inline bool looks_like(std::string_view typed, std::string_view name) {
  const std::size_t slack = std::max<std::size_t>(2, name.size() / 3);
  return typed.size() <= name.size() + slack && edit_distance(typed, name) <= slack;
}

}  // namespace shardstep::detail
