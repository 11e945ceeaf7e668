// Which tensors a GPT-2 has and how they are grouped into units. Names, shapes and orientation are
// those of Hugging Face's GPT-2 files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace train_gpt {

using token = std::uint32_t;

/// A model with this vocabulary reads a text as it is, each byte as a token.
inline constexpr std::size_t byte_vocabulary = 256;

struct gpt_config {
  std::size_t vocabulary = byte_vocabulary;
  std::size_t context = 64;  ///< The most tokens in one sequence.
  std::size_t width = 128;   ///< A multiple of `heads`.
  std::size_t heads = 4;
  std::size_t layers = 4;
};

/// Positions in the outer unit, which holds all that lies before and after the blocks. `wte` is
/// both the token embedding and the output layer.
namespace outer {
inline constexpr std::size_t wte = 0;
inline constexpr std::size_t wpe = 1;
inline constexpr std::size_t ln_f = 2;  ///< Its bias comes next.
}  // namespace outer

/// Positions of each layer's weight in a block's unit. The layer's bias comes next.
namespace block {
inline constexpr std::size_t ln_1 = 0;
inline constexpr std::size_t attn_c_attn = 2;
inline constexpr std::size_t attn_c_proj = 4;
inline constexpr std::size_t ln_2 = 6;
inline constexpr std::size_t mlp_c_fc = 8;
inline constexpr std::size_t mlp_c_proj = 10;
}  // namespace block

struct tensor_description {
  std::string name;
  std::vector<std::size_t> shape;  ///< Row-major; a linear layer's weight is inputs x outputs.
  double initial_mean = 0;
  double initial_deviation = 0;
  /// For a linear layer's weight, how many matrices of equal size it holds side by side; else 0.
  std::size_t matrices = 0;

  [[nodiscard]] std::size_t size() const;

  /// The value before training of element `index`, if this is the model's `tensor`th tensor.
  [[nodiscard]] float initial_value(std::uint64_t seed, std::size_t tensor,
                                    std::size_t index) const;
};

struct unit_description {
  std::string name;
  std::vector<tensor_description> tensors;

  [[nodiscard]] std::size_t size() const;
};

unit_description describe_outer(const gpt_config& config);
unit_description describe_block(const gpt_config& config, std::size_t layer);

/// The weights (T is const) or the gradients of one unit: a flat array for each position.
template <class T>
using unit_spans = std::vector<std::span<T>>;

}  // namespace train_gpt
