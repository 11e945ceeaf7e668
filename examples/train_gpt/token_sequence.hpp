// The contents of --data as tokens: the bytes of a text, or the ids of a token file.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "model/architecture.hpp"

namespace train_gpt {

class token_sequence {
 public:
  /// A token file is this, the number of ids in 8 bytes, and each id in 4; all little-endian.
  static constexpr std::string_view magic = "\x89TOKENS1";

  /// Throws, naming `source`, unless `contents` suit a model with that `vocabulary`.
  token_sequence(std::string contents, std::string_view source, std::size_t vocabulary);

  [[nodiscard]] bool is_text() const { return !contents_.starts_with(magic); }
  /// "bytes" or "tokens".
  [[nodiscard]] std::string unit() const { return is_text() ? "bytes" : "tokens"; }
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] token operator[](std::size_t index) const;
  /// For processes of one program to compare.
  [[nodiscard]] std::size_t hash() const { return std::hash<std::string>{}(contents_); }

 private:
  std::string contents_;
};

}  // namespace train_gpt
