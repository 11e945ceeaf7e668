#pragma once

// Collectives on short texts, with which ranks compare their settings and share their errors.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/core/checksum.hpp>
#include <shardstep/core/error.hpp>

namespace shardstep::detail {

/// Collective. Gives every rank the text of the first rank whose text is not empty.
inline std::string broadcast_first_nonempty(communicator_ref ranks, std::string mine) {
  const auto lengths = gather_values(ranks, mine.size());
  const auto first =
      std::find_if(lengths.begin(), lengths.end(), [](std::size_t length) { return length > 0; });
  if (first != lengths.end()) {
    mine.resize(*first);
    ranks.broadcast(as_writable_bytes(std::span{mine}), static_cast<int>(first - lengths.begin()));
  }
  return mine;
}

/// Throws on every rank, quoting the first line that differs, unless all pass the same `setup`.
inline void require_same_setup(communicator_ref ranks, const std::string& setup) {
  struct summary {
    std::uint64_t checksum;
    std::uint64_t length;
  };
  const auto all = gather_values(ranks, summary{checksum(setup), setup.size()});
  const auto odd = std::find_if(all.begin(), all.end(),
                                [&](const summary& s) { return s.checksum != all[0].checksum; });
  if (odd == all.end()) {
    return;
  }
  const auto setup_of = [&](int rank) {
    std::string text = setup;
    text.resize(all[static_cast<std::size_t>(rank)].length);
    ranks.broadcast(as_writable_bytes(std::span{text}), rank);
    return text;
  };
  const auto odd_rank = static_cast<int>(odd - all.begin());
  const std::string expected = setup_of(0);
  const std::string found = setup_of(odd_rank);
  const auto expected_lines = split(expected, '\n');
  const auto found_lines = split(found, '\n');
  const auto [expected_line, found_line] = std::mismatch(
      expected_lines.begin(), expected_lines.end(), found_lines.begin(), found_lines.end());
  fail<communication_error>(
      "rank ", odd_rank, " has ", found_line == found_lines.end() ? "nothing" : *found_line,
      " where rank 0 has ", expected_line == expected_lines.end() ? "nothing" : *expected_line,
      "; build every rank with the same layout and options");
}

}  // namespace shardstep::detail
