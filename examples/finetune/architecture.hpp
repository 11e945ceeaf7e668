// What the config.json of a Llama or a Qwen3 says about the model.
#pragma once

#include <cstdint>
#include <numbers>
#include <string>

#include <torch/types.h>

#include "json_file.hpp"

namespace finetune {

struct architecture {
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::int64_t mlp_width = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t key_heads = 0;  ///< Each serves `heads / key_heads` query heads.
  std::int64_t head_width = 0;
  std::int64_t padding_token = -1;  ///< Looking it up gives its embedding no gradient.
  double norm_epsilon = 0;
  bool norms_heads = false;  ///< This is all that sets Qwen3 apart from Llama.
  bool ties_head = false;
  /// The angle by which each pair of a head's elements turns from one position to the next.
  torch::Tensor frequencies{};
};

inline torch::Tensor rotary_frequencies(const json_file& config, std::int64_t head_width) {
  // Before version 5, transformers wrote rope_scaling, with rope_theta beside it.
  const std::string rope =
      config.find("rope_scaling").empty() ? "rope_parameters/" : "rope_scaling/";
  config.expect("partial_rotary_factor", 1);
  config.expect(rope + "partial_rotary_factor", 1);
  const double theta = config.positive(rope + "rope_theta", config.positive("rope_theta", 10'000));
  torch::Tensor plain = 1 / torch::pow(theta, torch::arange(0, head_width, 2) / head_width);

  const std::string type = rope + (config.find(rope + "type").is_null() ? "rope_type" : "type");
  if (config.find(type, "default") == "default") {
    return plain;
  }
  if (config.find(type) != "llama3") {
    config.refuse(type, R"(only "default" and "llama3" are implemented)");
  }
  // Llama 3 reaches a longer context by slowing the pairs that made few turns in the original one.
  // Those that made many keep their speed, and those in between get a blend.
  const double context = config.positive(rope + "original_max_position_embeddings");
  const double few = config.positive(rope + "low_freq_factor");
  const double many = config.positive(rope + "high_freq_factor");
  const torch::Tensor turns = plain * context / (2 * std::numbers::pi);
  const torch::Tensor kept = ((turns - few) / (many - few)).clamp(0, 1);
  return torch::lerp(plain / config.positive(rope + "factor"), plain, kept);
}

/// Refuses each key that would make transformers compute something else than model.hpp does.
inline architecture architecture_of(const json_file& config) {
  const bool is_qwen3 = config.find("model_type") == "qwen3";
  if (!is_qwen3 && config.find("model_type") != "llama") {
    config.refuse("model_type", R"(only "llama" and "qwen3" are implemented)");
  }
  config.expect("hidden_act", "silu");
  config.expect("attention_bias", false);
  config.expect("attention_dropout", 0);
  config.expect("mlp_bias", false);
  config.expect("use_sliding_window", false);
  for (const json& type : config.find("layer_types")) {
    if (type != "full_attention") {
      config.refuse("layer_types", R"(only "full_attention" is implemented)");
    }
  }
  if (!config.find("quantization_config").is_null()) {
    config.refuse("quantization_config", "use the model as it was before it was quantised");
  }

  architecture shape{.vocabulary = config.count("vocab_size"),
                     .width = config.count("hidden_size"),
                     .mlp_width = config.count("intermediate_size"),
                     .layers = config.count("num_hidden_layers"),
                     .heads = config.count("num_attention_heads"),
                     .norm_epsilon = config.positive("rms_norm_eps", 1e-6),
                     .norms_heads = is_qwen3,
                     .ties_head = config.is_on("tie_word_embeddings")};
  shape.key_heads = config.count("num_key_value_heads", shape.heads);
  if (shape.heads % shape.key_heads != 0) {
    config.refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  shape.head_width = config.count("head_dim", is_qwen3 ? 128 : shape.width / shape.heads);
  if (shape.head_width % 2 != 0) {
    config.refuse("head_dim", "a head's width must be even");
  }
  if (const json token = config.find("pad_token_id"); token.is_number_integer()) {
    // As in Python, a negative index counts from the end.
    shape.padding_token = token.get<std::int64_t>() + (token < 0 ? shape.vocabulary : 0);
  }
  shape.frequencies = rotary_frequencies(config, shape.head_width);
  return shape;
}

}  // namespace finetune
