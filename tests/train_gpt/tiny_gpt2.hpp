// A Hugging Face folder with a tiny GPT-2, and token files, written without the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "gpt_reference.hpp"
#include "program.hpp"

namespace train_gpt::testing {

struct stored_tensor {
  std::vector<std::size_t> shape;
  std::vector<float> values;

  bool operator==(const stored_tensor&) const = default;
};

struct tiny_gpt2 {
  /// More than one of the slices in which the model multiplies by it, and more than a byte.
  static constexpr std::uint32_t vocabulary = 601;

  /// 2 layers of width 6 with 2 heads, and 12 positions. Each name starts with `prefix`.
  explicit tiny_gpt2(const std::string& prefix = "");

  void write(const workspace& here, const std::string& folder) const;

  std::map<std::string, std::string> config;  ///< Each key, with its value's JSON text.
  std::map<std::string, stored_tensor> tensors;
};

/// The tensors of an fp32 safetensors file.
std::map<std::string, stored_tensor> read_tensors(const std::string& contents);

/// A `tiny_gpt2`'s computation, with these tensors.
reference_gpt reference_with(const std::map<std::string, stored_tensor>& tensors);

std::string token_file(const std::vector<std::uint32_t>& ids);

}  // namespace train_gpt::testing
