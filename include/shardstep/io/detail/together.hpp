#pragma once

// Ranks work on files by themselves, in phases. After each, all go on or all throw.

#include <cstdint>
#include <exception>
#include <new>
#include <span>
#include <string>
#include <utility>

#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/zero/team.hpp>

namespace shardstep::detail {

/// Collective. Runs `work`, which is not. If it throws on any rank, every rank throws the first
/// such error, with its type, so that all take the same way out.
template <class Work>
void together(const team& members, Work work) {
  // The first letter carries the type.
  std::string problem;
  const auto describe = [&](const char* type, const char* message) {
    problem = concat(type, message);
    problem += members.size() > 1 ? concat(" (on rank ", members.ranks().rank(), ")") : "";
  };
  try {
    work();
  } catch (const damaged_file_error& failure) {
    describe("d", failure.what());
  } catch (const io_error& failure) {
    describe("i", failure.what());
  } catch (const resource_error& failure) {
    describe("r", failure.what());
  } catch (const std::bad_alloc&) {
    describe("r", "shardstep: out of memory; leave 64 MiB for each rank to use files with");
  } catch (const usage_error& failure) {
    describe("u", failure.what());
  } catch (const std::exception& failure) {
    describe("e", failure.what());
  }
  members.communicate([&] { problem = first_text(members.ranks(), std::move(problem)); });
  if (problem.empty()) {
    return;
  }
  const std::string message = problem.substr(1);
  switch (problem.front()) {
    case 'd':
      throw damaged_file_error(message);
    case 'i':
      throw io_error(message);
    case 'r':
      throw resource_error(message);
    case 'u':
      throw usage_error(message);
    default:
      throw error(message);
  }
}

inline bool is_first_rank(const team& members) { return members.ranks().rank() == 0; }

/// Collective. As `together`, but only rank 0 works.
template <class Work>
void on_first_rank(const team& members, Work work) {
  together(members, [&] {
    if (is_first_rank(members)) {
      work();
    }
  });
}

/// Collective. The same, and every rank gets the text that `work` returns.
template <class Work>
std::string text_from_first_rank(const team& members, Work work) {
  std::string text;
  on_first_rank(members, [&] { text = work(); });
  members.communicate([&] { text = first_text(members.ranks(), std::move(text)); });
  return text;
}

/// For a call's `arguments`. The length keeps ("ab", "c") apart from ("a", "bc").
inline std::uint64_t checksum_of_text(const std::string& text, std::uint64_t earlier = 1) {
  return checksum(as_bytes(std::span{text}), earlier + text.size());
}

inline void require_a_path(const std::string& path, const char* action) {
  if (path.empty()) {
    fail("cannot ", action, ": the path is empty; give one, such as \".\"");
  }
}

}  // namespace shardstep::detail
