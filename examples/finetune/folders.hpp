// The folders of transformers and peft: the model that a run starts from, and the one it writes.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <string>

#include <shardstep/io.hpp>

#include "lora.hpp"
#include "model.hpp"
#include "settings.hpp"

namespace finetune {

inline std::string name_in_adapter(const std::string& name) { return "base_model.model." + name; }

/// The model of --model, with the adapter that the flags ask for.
struct starting_point {
  json_file config;
  architecture shape = architecture_of(config);
  std::optional<lora_config> lora{};
};

inline starting_point read_starting_point(const settings& run, std::ostream& notes) {
  starting_point start{json_file::read(fs::path(run.model) / "config.json",
                                       "give --model a folder that transformers loads")};
  if (!run.adapter.empty()) {
    const auto config = json_file::read(fs::path(run.adapter) / "adapter_config.json",
                                        "give --adapter a folder that peft saved");
    start.lora = from_peft(config);
    if (config.find("lora_dropout", 0) != 0) {
      notes << config.path.string() << ": lora_dropout: no effect: there is no dropout here\n";
    }
  } else if (!run.full) {
    start.lora = run.lora;
  }
  return start;
}

inline std::shared_ptr<language_model> make_model(const starting_point& start,
                                                  const settings& run) {
  auto model = std::make_shared<language_model>(start.shape);
  if (start.lora) {
    add_lora(*model, *start.lora, run.seed);
  }
  return model;
}

/// A tensor that the model has no place for means that the config describes another model. Some
/// files do have spare ones: a tied head a second time, or the rotary frequencies.
inline void require_all_used(const ss::loaded_weights& loaded, const fs::path& folder) {
  for (const std::string& name : loaded.unused) {
    if (name != "lm_head.weight" && !name.ends_with(".inv_freq")) {
      fail(folder, " has the tensor '", name, "', which its config does not call for; ",
           "do the files belong together?");
    }
  }
}

/// Collective. Each rank reads only its own slice of each tensor.
void load_starting_point(auto& sharded, const settings& run) {
  require_all_used(ss::load_weights(sharded, run.model, {.may_be_missing = is_lora}), run.model);
  if (!run.adapter.empty()) {
    require_all_used(
        ss::load_weights(sharded, fs::path(run.adapter) / "adapter_model.safetensors",
                         {.name_in_file = name_in_adapter, .may_be_missing = std::not_fn(is_lora)}),
        run.adapter);
  }
}

inline fs::path checkpoint_folder(const settings& run) {
  return fs::path(run.output) / "checkpoints";
}

/// A run writes only to an empty folder, or to one that it is resuming in.
inline void claim_output(const settings& run) {
  std::error_code not_there;
  if (fs::equivalent(run.output, run.model, not_there) ||
      fs::equivalent(run.output, run.adapter, not_there)) {
    fail("the run would overwrite its own input; give --output another folder");
  }
  if (fs::exists(run.output) && !fs::is_empty(run.output) && !fs::exists(checkpoint_folder(run))) {
    fail("'", run.output, "' is not empty; give --output a new folder");
  }
  fs::create_directories(checkpoint_folder(run));
}

inline void copy_tokenizer(const fs::path& from, const fs::path& to) {
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt",
        "added_tokens.json", "special_tokens_map.json", "chat_template.jinja",
        "generation_config.json"}) {
    if (fs::exists(from / name)) {
      fs::remove(to / name);  // An earlier copy may be as read-only as its original.
      fs::copy_file(from / name, to / name);
    }
  }
}

/// Collective. The weights stream to rank 0 in pieces, so here too no rank holds them all.
void export_result(auto& sharded, const starting_point& start, const settings& run,
                   ss::precision_id precision, ss::communicator_ref ranks) {
  const fs::path folder = run.output;
  const ss::export_options split{.max_file_bytes = run.max_file_size.value_or(5'000'000'000)};
  // transformers converts the weights to the type that the config names.
  json config = start.config.values;
  config.erase("torch_dtype");
  if (start.lora) {
    config = to_peft(*start.lora, run.model);
    ss::export_weights<float>(sharded, folder / "adapter_model.safetensors",
                              {.name_in_file = name_in_adapter, .include = is_lora});
  } else if (precision == ss::precision_id::fp32) {
    config["dtype"] = "float32";
    ss::export_weights<float>(sharded, folder / "model.safetensors", split);
  } else if (precision == ss::precision_id::mixed_fp16) {
    config["dtype"] = "float16";
    ss::export_weights<ss::fp16>(sharded, folder / "model.safetensors", split);
  } else {
    config["dtype"] = "bfloat16";
    ss::export_weights<ss::bf16>(sharded, folder / "model.safetensors", split);
  }
  if (ranks.rank() == 0) {
    copy_tokenizer(run.model, folder);
    write_json(folder / (start.lora ? "adapter_config.json" : "config.json"), config);
  }
}

}  // namespace finetune
