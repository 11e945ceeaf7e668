// The text to learn from, cut into batches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "model/architecture.hpp"
#include "token_sequence.hpp"

namespace train_gpt {

/// Sequences of `length` tokens, one after another. `targets[i]` follows `inputs[i]` in the text.
struct batch {
  std::vector<token> inputs;
  std::vector<token> targets;
  std::size_t length = 0;
};

class corpus {
 public:
  /// Holds back the last tenth of `contents` for validation. Throws, naming `source`, unless that
  /// tenth has room for a sequence of `length` tokens and the target of its last one.
  corpus(std::string contents, std::string_view source, std::size_t length,
         std::size_t vocabulary = byte_vocabulary);

  /// Sequences `first` to `first + count` of a step. Where each one starts depends on (seed, step,
  /// its number) alone, so any division among ranks and micro-batches trains on the same text.
  [[nodiscard]] batch training_batch(std::uint64_t seed, std::uint64_t step, std::size_t first,
                                     std::size_t count) const;

  /// Up to 512 sequences that do not overlap, spread evenly over the text held back, in batches of
  /// at most `batch_size`.
  [[nodiscard]] std::vector<batch> validation_batches(std::size_t batch_size) const;

  /// The first sequence of the text held back.
  [[nodiscard]] std::vector<token> prompt() const;

  [[nodiscard]] const token_sequence& tokens() const { return tokens_; }
  [[nodiscard]] std::size_t training_size() const { return tokens_.size() - validation_size(); }
  [[nodiscard]] std::size_t validation_size() const;

 private:
  token_sequence tokens_;
  std::size_t length_;
};

/// The .hpp files in and below `directory`, sorted by path.
std::vector<std::filesystem::path> headers_in(const std::filesystem::path& directory);

/// The contents of `files`, joined.
std::string read_files(const std::vector<std::filesystem::path>& files);

}  // namespace train_gpt
