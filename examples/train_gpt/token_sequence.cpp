#include "token_sequence.hpp"

#include <cstdint>
#include <stdexcept>
#include <utility>

namespace train_gpt {
namespace {

constexpr std::size_t count_bytes = 8;
constexpr std::size_t id_bytes = 4;
constexpr std::size_t header_bytes = token_sequence::magic.size() + count_bytes;

std::uint64_t little_endian(std::string_view bytes, std::size_t first, std::size_t count) {
  std::uint64_t value = 0;
  for (std::size_t i = first + count; i-- > first;) {
    value = (value << 8U) | static_cast<unsigned char>(bytes[i]);
  }
  return value;
}

[[noreturn]] void refuse_data(std::string_view source, const std::string& fault) {
  throw std::runtime_error("the data in '" + std::string(source) + "' " + fault);
}

}  // namespace

token_sequence::token_sequence(std::string contents, std::string_view source,
                               std::size_t vocabulary)
    : contents_(std::move(contents)) {
  if (contents_.starts_with("version https://git-lfs.github.com/spec/")) {
    refuse_data(source, "is only a Git LFS pointer; run git lfs pull");
  }
  using std::to_string;
  if (is_text()) {
    if (vocabulary != byte_vocabulary) {
      refuse_data(source, "is not a token file, and a model with a vocabulary of " +
                              to_string(vocabulary) + " cannot read bytes; give --data what " +
                              "examples/train_gpt/fetch_gpt2.py makes of the text");
    }
    return;
  }
  if (contents_.size() < header_bytes) {
    refuse_data(source, "is a token file that ends within its header; tokenise the text again");
  }
  const std::uint64_t count = little_endian(contents_, magic.size(), count_bytes);
  if (const std::size_t rest = contents_.size() - header_bytes;
      rest % id_bytes != 0 || rest / id_bytes != count) {
    refuse_data(source, "is a token file whose header gives " + to_string(count) +
                            " ids of 4 bytes, but " + to_string(rest) +
                            " bytes follow; tokenise the text again");
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (const token id = (*this)[i]; id >= vocabulary) {
      refuse_data(source, "has id " + to_string(id) + " at position " + to_string(i) +
                              ", outside the model's vocabulary of " + to_string(vocabulary) +
                              "; give --model the model whose tokenizer made it");
    }
  }
}

std::size_t token_sequence::size() const {
  return is_text() ? contents_.size() : (contents_.size() - header_bytes) / id_bytes;
}

token token_sequence::operator[](std::size_t index) const {
  return static_cast<token>(
      is_text() ? little_endian(contents_, index, 1)
                : little_endian(contents_, header_bytes + (index * id_bytes), id_bytes));
}

}  // namespace train_gpt
