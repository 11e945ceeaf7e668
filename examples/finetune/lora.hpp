// LoRA (Hu et al., 2021), with the names and the config of peft. A frozen projection y = Wx becomes
// y = Wx + scale B(Ax), in which only the thin matrices A and B are trained.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <ATen/CPUGeneratorImpl.h>

#include "json_file.hpp"
#include "model.hpp"

namespace finetune {

struct lora_config {
  std::int64_t rank = 8;
  double alpha = 16;
  bool rank_stabilized = false;
  /// A projection is adapted if its name ends in one of these.
  std::vector<std::string> targets{"q_proj",    "k_proj",  "v_proj",   "o_proj",
                                   "gate_proj", "up_proj", "down_proj"};

  [[nodiscard]] double scale() const {
    const auto r = static_cast<double>(rank);
    return alpha / (rank_stabilized ? std::sqrt(r) : r);
  }
};

inline json to_peft(const lora_config& lora, const fs::path& base_model) {
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", fs::absolute(base_model)},
          {"r", lora.rank},
          {"lora_alpha", lora.alpha},
          {"use_rslora", lora.rank_stabilized},
          {"target_modules", lora.targets}};
}

inline lora_config from_peft(const json_file& config) {
  // peft keeps gaining variants of LoRA. Refusing every other key that is turned on also covers
  // those of its future versions.
  const std::set<std::string> understood{"auto_mapping",   "base_model_name_or_path", "bias",
                                         "inference_mode", "init_lora_weights",       "lora_alpha",
                                         "lora_dropout",   "megatron_core",           "peft_type",
                                         "peft_version",   "qalora_group_size",       "r",
                                         "revision",       "target_modules",          "task_type",
                                         "use_rslora"};
  for (const auto& [key, value] : config.values.items()) {
    if (!understood.contains(key) && !value.empty() && value != json(false)) {
      config.refuse(key, "only plain LoRA is implemented, so merge this adapter into its model");
    }
  }
  config.expect("peft_type", "LORA");
  config.expect("bias", "none");
  // PiSSA and its kin change the base model's weights too, each time that peft loads the adapter.
  if (const json start = config.find("init_lora_weights"); start.is_string()) {
    config.expect("init_lora_weights", "gaussian");
  }
  const json targets = config.find("target_modules");
  if (!targets.is_array() || targets.empty() || !std::ranges::all_of(targets, &json::is_string)) {
    config.refuse("target_modules", R"(write it as a list, such as ["q_proj", "v_proj"])");
  }
  return {.rank = config.count("r", 8),
          .alpha = config.positive("lora_alpha", 8),
          .rank_stabilized = config.is_on("use_rslora"),
          .targets = targets};
}

inline bool is_lora(const ss::tensor_spec& tensor) {
  return tensor.name.find(".lora_") != std::string::npos;
}

/// B starts at zero, so training starts from the model as it was.
inline void adapt(linear& projection, const lora_config& lora, const at::Generator& random) {
  const std::int64_t inputs = projection.weight.size(1);
  const auto a = projection.register_module("lora_A", std::make_shared<linear>(inputs, lora.rank));
  const auto b = projection.register_module(
      "lora_B", std::make_shared<linear>(lora.rank, projection.weight.size(0)));
  const torch::NoGradGuard no_grad;
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  a->weight.uniform_(-bound, bound, random);
  b->weight.zero_();
  projection.side_path = [a, b, scale = lora.scale()](const Tensor& x) {
    return b->forward(a->forward(x)) * scale;
  };
}

/// Freezes the model, and adapts the targets in its layers. A frozen parameter is sharded like any
/// other, but has no gradient, no master copy and no optimizer state.
inline void add_lora(language_model& model, const lora_config& lora, std::uint64_t seed) {
  for (Tensor& parameter : model.parameters()) {
    parameter.set_requires_grad(false);
  }
  // Ranks that are threads would take turns at libtorch's default generator, in no fixed order.
  const auto random = at::make_generator<at::CPUGeneratorImpl>(seed);
  std::set<std::string> unmatched(lora.targets.begin(), lora.targets.end());
  for (const auto& module : model.layers->named_modules(".model.layers")) {
    const auto target = std::ranges::find_if(
        lora.targets, [&](const std::string& end) { return module.key().ends_with("." + end); });
    if (auto* projection = module.value()->as<linear>();
        projection != nullptr && target != lora.targets.end()) {
      adapt(*projection, lora, random);
      unmatched.erase(*target);
    }
  }
  if (!unmatched.empty()) {
    fail("LoRA's target '", *unmatched.begin(), "' is no projection in a layer; choose among ",
         json(lora_config{}.targets));
  }
}

}  // namespace finetune
