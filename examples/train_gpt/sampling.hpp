// Writing text with a model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/architecture.hpp"

namespace train_gpt {

/// From one sequence to the log-probability of each token coming next.
using predictor = std::function<std::vector<float>(std::span<const token>)>;

/// The token that a `uniform` number in [0, 1) selects from softmax(logits / temperature).
token pick_token(std::span<const float> logits, double temperature, double uniform);

/// `count` tokens that continue `prompt`, each predicted from as many tokens as the prompt has.
std::vector<token> sample_tokens(const predictor& predict, std::span<const token> prompt,
                                 std::size_t count, std::uint64_t seed);

/// The tokens' `spellings`, joined. A token whose spelling is empty appears as <its id>.
std::string spell(std::span<const token> tokens, std::span<const std::string> spellings);

/// The spellings of a model whose tokens are bytes.
std::vector<std::string> byte_spellings();

/// The bytes that a key of GPT-2's vocab.json stands for; empty if it is no such key.
std::string bytes_of_piece(std::string_view piece);

}  // namespace train_gpt
