#pragma once

// The errors about named files, and helpers that quote a file's contents safely.

#include <array>
#include <cerrno>
#include <cstddef>
#include <string>
#include <string_view>

#include <shardstep/core/error.hpp>
#include <shardstep/system/memory_limits.hpp>

namespace shardstep::detail {

/// Makes text from a file fit for a message: it is cut short between two UTF-8 characters, and
/// control characters become question marks.
inline std::string excerpt(std::string_view text, std::size_t longest = 120) {
  const auto continues_a_letter = [&](std::size_t i) {
    return (static_cast<unsigned char>(text[i]) & 0xc0U) == 0x80U;
  };
  while (longest > 0 && longest < text.size() && continues_a_letter(longest)) {
    --longest;
  }
  std::string shown{text.substr(0, longest)};
  for (char& letter : shown) {
    letter = static_cast<unsigned char>(letter) < ' ' ? '?' : letter;
  }
  return text.size() > longest ? shown + "..." : shown;
}

inline std::string in_quotes(std::string_view name) { return concat("'", excerpt(name), "'"); }

/// Throws `damaged_file_error`. The pieces of `fault` say what is wrong with the file.
template <class... Pieces>
[[noreturn]] void fail_damaged(const std::string& path, const Pieces&... fault) {
  fail<damaged_file_error>("cannot use '", path, "': ", fault...,
                           "; check the path, or restore it from a good copy");
}

/// Throws `io_error` for a path at which ranks see different things.
[[noreturn]] inline void fail_unshared(const std::string& path) {
  fail<io_error>("ranks do not all find the same '", path,
                 "'; keep checkpoints on a file system that every rank sees, and a model there or "
                 "in equal copies");
}

/// How the small file starts that a clone has in place of a large one, until that is fetched.
inline constexpr std::string_view git_lfs_pointer = "version https://git-lfs.github.com/spec/";

/// Throws `damaged_file_error` if `start`, the first bytes of a file, show that it is one of the
/// things that people download in place of the file that they wanted.
inline void refuse_impostor(const std::string& path, std::string_view start) {
  constexpr std::array<std::array<std::string_view, 2>, 5> impostors{{
      {git_lfs_pointer, "a Git LFS pointer, and not the file itself; run git lfs pull"},
      {"<!DOCTYPE", "a web page; download the file itself"},
      {"<!doctype", "a web page; download the file itself"},
      {"PK\x03\x04", "a zip archive, as torch.save writes; convert it to safetensors"},
      {"GGUF", "a GGUF file; convert it to safetensors"},
  }};
  for (const auto& [signature, what] : impostors) {
    if (start.starts_with(signature)) {
      fail<damaged_file_error>("cannot use '", path, "': it is ", what);
    }
  }
}

/// Throws `io_error` for a failed system call: "cannot <verb> '<path>': <cause>".
[[noreturn]] inline void fail_on_file(std::string_view verb, const std::string& path,
                                      int cause = errno) {
  fail<io_error>("cannot ", verb, " '", path, "': ", describe_errno(cause), "; ",
                 advice_on(cause, "check that path, its permissions and its disk"));
}

}  // namespace shardstep::detail
