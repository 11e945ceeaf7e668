#include "sampling.hpp"

#include <algorithm>
#include <cmath>

#include "random.hpp"

namespace train_gpt {

token pick_token(std::span<const float> logits, double temperature, double uniform) {
  const float largest = std::ranges::max(logits);
  std::vector<double> cumulative;
  double total = 0;
  for (const float logit : logits) {
    total += std::exp(static_cast<double>(logit - largest) / temperature);
    cumulative.push_back(total);
  }
  // The last token takes whatever the others leave, so even NaN selects a valid one.
  const auto chosen = std::upper_bound(cumulative.begin(), cumulative.end() - 1, uniform * total);
  return static_cast<token>(chosen - cumulative.begin());
}

std::vector<token> sample_tokens(const predictor& predict, std::span<const token> prompt,
                                 std::size_t count, std::uint64_t seed) {
  constexpr double temperature = 0.7;

  std::vector<token> tokens(prompt.begin(), prompt.end());
  for (std::size_t i = 0; i < count; ++i) {
    const double uniform = to_uniform(random_bits(seed, purpose::sampled_token, 0, i));
    const std::vector<float> logits = predict(std::span{tokens}.last(prompt.size()));
    tokens.push_back(pick_token(logits, temperature, uniform));
  }
  return {tokens.begin() + std::ssize(prompt), tokens.end()};
}

std::string spell(std::span<const token> tokens, std::span<const std::string> spellings) {
  std::string text;
  for (const token id : tokens) {
    text += spellings[id].empty() ? '<' + std::to_string(id) + '>' : spellings[id];
  }
  return text;
}

std::vector<std::string> byte_spellings() {
  std::vector<std::string> spellings(byte_vocabulary);
  for (std::size_t byte = 0; byte < spellings.size(); ++byte) {
    spellings[byte].push_back(static_cast<char>(byte));
  }
  return spellings;
}

// A visible Latin-1 byte is written as the letter of its own number, and the 68 others, in order,
// as the letters from U+0100. In UTF-8 each of those letters takes one byte or two.
std::string bytes_of_piece(std::string_view piece) {
  static const std::string invisible = [] {
    std::string bytes;
    for (unsigned byte = 0; byte < 256; ++byte) {
      if (byte <= ' ' || (byte >= 0x7f && byte <= 0xa0) || byte == 0xad) {
        bytes += static_cast<char>(byte);
      }
    }
    return bytes;
  }();

  std::string bytes;
  for (std::size_t i = 0; i < piece.size(); ++i) {
    unsigned letter = static_cast<unsigned char>(piece[i]);
    if (letter >= 0x80) {
      if (letter >= 0xe0 || ++i == piece.size()) {
        return "";
      }
      letter = ((letter & 0x1fU) << 6U) | (static_cast<unsigned char>(piece[i]) & 0x3fU);
    }
    if (letter >= 256 + invisible.size()) {
      return "";
    }
    bytes += letter < 256 ? static_cast<char>(letter) : invisible[letter - 256];
  }
  return bytes;
}

}  // namespace train_gpt
