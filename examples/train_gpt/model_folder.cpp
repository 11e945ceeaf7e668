#include "model_folder.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <utility>

#include <nlohmann/json.hpp>

#include "flags.hpp"
#include "sampling.hpp"

namespace train_gpt {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* config_name = "config.json";
constexpr const char* weights_name = "model.safetensors";
constexpr const char* index_name = "model.safetensors.index.json";
/// An export takes these over as they are.
constexpr std::array companions{
    "added_tokens.json",     "generation_config.json", "merges.txt", "special_tokens_map.json",
    "tokenizer_config.json", "tokenizer.json",         "vocab.json"};

[[noreturn]] void refuse_model(const fs::path& file, const std::string& fault) {
  throw std::runtime_error("cannot use '" + file.string() + "': " + fault +
                           "; give --model the folder of a Hugging Face GPT-2, such as "
                           "examples/train_gpt/fetch_gpt2.py makes");
}

std::string contents_of(const fs::path& file) {
  std::error_code fault;
  if (!fs::is_regular_file(file, fault)) {
    refuse_model(file, fault ? fault.message() : "it is not a file");
  }
  const std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    refuse_model(file, std::generic_category().message(errno));
  }
  std::ostringstream contents;
  contents << stream.rdbuf();
  if (contents.view().starts_with("version https://git-lfs.github.com/spec/")) {
    throw std::runtime_error(
        "cannot use '" + file.string() +
        "': it is a Git LFS pointer, and not the file itself; run git lfs pull");
  }
  return contents.str();
}

/// Printing and copying JSON recurse, so a file may be only so deep.
bool is_deeper_than(const json& value, int levels) {  // NOLINT(misc-no-recursion)
  if (value.is_structured()) {
    for (const json& part : value) {
      if (levels == 0 || is_deeper_than(part, levels - 1)) {
        return true;
      }
    }
  }
  return false;
}

json read_object(const fs::path& file) {
  try {
    json document = json::parse(contents_of(file));
    if (!document.is_object() || is_deeper_than(document, 64)) {
      refuse_model(file, "its JSON is not an object of at most 64 levels");
    }
    return document;
  } catch (const json::exception& fault) {
    refuse_model(file, std::string("its JSON is not valid (") + fault.what() + ")");
  }
}

/// A key that is left out has the default of transformers' GPT2Config, which also takes the
/// `alias`.
std::size_t size_in(const json& config, const fs::path& file, const char* key, const char* alias,
                    std::size_t fallback, std::size_t most) {
  const auto found = config.find(config.contains(alias) ? alias : key);
  if (found == config.end()) {
    return fallback;
  }
  if (!found->is_number_unsigned() || *found < 1 || *found > most) {
    refuse_model(file, found.key() + " is " + found->dump() + ", not a whole number from 1 to " +
                           std::to_string(most));
  }
  return found->get<std::size_t>();
}

gpt_config shape_in(const json& config, const fs::path& file) {
  if (const json type = config.value("model_type", json()); type != "gpt2") {
    refuse_model(file, "model_type is " + type.dump() + R"(, not "gpt2")");
  }
  const gpt_config shape{
      .vocabulary = size_in(config, file, "vocab_size", "vocab_size", 50257, 1U << 24U),
      .context = size_in(config, file, "n_positions", "max_position_embeddings", 1024, 1U << 24U),
      .width = size_in(config, file, "n_embd", "hidden_size", 768, 65536),
      .heads = size_in(config, file, "n_head", "num_attention_heads", 12, 65536),
      .layers = size_in(config, file, "n_layer", "num_hidden_layers", 12, 1024)};
  if (shape.width % shape.heads != 0) {
    refuse_model(file, "n_head " + std::to_string(shape.heads) + " does not divide n_embd " +
                           std::to_string(shape.width));
  }
  return shape;
}

/// The keys that change what a GPT-2 computes, each with the values that model/ implements.
void check_arithmetic(const json& config, const fs::path& file, const gpt_config& shape) {
  const json implemented = {
      {"activation_function", json::array({"gelu_new", "gelu_pytorch_tanh", "gelu_fast"})},
      {"add_cross_attention", json::array({false})},
      {"layer_norm_epsilon", json::array({1e-5})},
      {"n_inner", json::array({nullptr, 4 * shape.width})},
      {"pruned_heads", json::array({json::object()})},
      {"quantization_config", json::array({nullptr})},
      {"scale_attn_by_inverse_layer_idx", json::array({false})},
      {"scale_attn_weights", json::array({true})},
      {"tie_word_embeddings", json::array({true})}};
  for (const auto& known : implemented.items()) {
    const json& values = known.value();
    const json value = config.value(known.key(), values.front());
    if (std::find(values.begin(), values.end(), value) == values.end()) {
      refuse_model(file, known.key() + " is " + value.dump() + ", and train_gpt implements only " +
                             values.dump());
    }
  }
}

void check_flags(const settings& run, const gpt_config& shape) {
  const auto check = [&](const std::string& flag, std::size_t asked, std::size_t actual) {
    if (run.given.contains(flag) && asked != actual) {
      throw cli::flag_error(flag + " is " + std::to_string(asked) + ", but the model in '" +
                            run.model_dir + "' has " + std::to_string(actual) + "; leave out " +
                            flag);
    }
  };
  check("--layers", run.model.layers, shape.layers);
  check("--width", run.model.width, shape.width);
  check("--heads", run.model.heads, shape.heads);
  if (run.given.contains("--context") && run.context > shape.context) {
    throw cli::flag_error("--context is " + std::to_string(run.context) + ", but the model in '" +
                          run.model_dir + "' has " + std::to_string(shape.context) +
                          " positions; give at most that");
  }
}

/// GPT2LMHeadModel saves its tensors under a prefix, and GPT2Model under none. A damaged file is
/// left for `load_weights` to describe.
std::string prefix_of_names(const fs::path& folder) {
  std::string names;
  if (std::error_code ignored; fs::exists(folder / weights_name, ignored)) {
    std::ifstream file(folder / weights_name, std::ios::binary);
    std::uint64_t header_bytes = 0;
    file.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes);
    names.resize(std::min<std::uint64_t>(header_bytes, 32U << 20U));
    file.read(names.data(), std::ssize(names));
  } else if (fs::exists(folder / index_name, ignored)) {
    names = contents_of(folder / index_name);
  } else {
    refuse_model(folder, std::string("it has no ") + weights_name + " or " + index_name);
  }
  return names.find(R"("transformer.wte.weight")") == std::string::npos ? "" : "transformer.";
}

/// The file takes its name only once it is whole.
void replace_file(const fs::path& file, const std::string& contents) {
  const fs::path draft = file.string() + ".partial";
  std::ofstream stream(draft, std::ios::binary);
  stream << contents;
  stream.close();
  if (!stream) {
    throw std::runtime_error("cannot write '" + draft.string() +
                             "': " + std::generic_category().message(errno) +
                             "; give --export another path");
  }
  fs::rename(draft, file);
}

}  // namespace

settings with_model(settings run) {
  if (run.model_dir.empty()) {
    return run;
  }
  const fs::path file = fs::path(run.model_dir) / config_name;
  const json config = read_object(file);
  const gpt_config shape = shape_in(config, file);
  check_arithmetic(config, file, shape);
  check_flags(run, shape);

  run.model = shape;
  run.name_prefix = prefix_of_names(run.model_dir);
  run.context = std::min(run.context, shape.context);
  if (!run.given.contains("--sample")) {
    run.sample = 40;  // Each token takes a whole forward pass.
  }
  if (!run.export_file.empty() && !run.export_file.ends_with(".safetensors")) {
    run.export_file = fs::path(run.export_file) / weights_name;
  }
  return run;
}

std::vector<fs::path> model_files(const settings& run) {
  std::vector<fs::path> files;
  std::error_code no_such_folder;
  for (const fs::directory_entry& entry : fs::directory_iterator(run.model_dir, no_such_folder)) {
    const fs::path kind = entry.path().extension();
    if (kind == ".safetensors" || kind == ".json" || kind == ".txt") {
      files.push_back(entry.path());
    }
  }
  return files;
}

std::vector<std::string> read_spellings(const settings& run) {
  fs::path file = fs::path(run.model_dir) / "vocab.json";
  json ids;
  if (fs::exists(file)) {
    ids = read_object(file);
  } else if (fs::exists(file.replace_filename("tokenizer.json"))) {
    const json tokenizer = read_object(file);
    if (tokenizer.contains("model") && tokenizer["model"].contains("vocab")) {
      ids = tokenizer["model"]["vocab"];
    }
  }
  std::vector<std::string> spellings(run.model.vocabulary);
  for (const auto& entry : ids.items()) {
    if (entry.value().is_number_unsigned() && entry.value() < spellings.size()) {
      spellings[entry.value().get<std::size_t>()] = bytes_of_piece(entry.key());
    }
  }
  return spellings;
}

bool exports_a_folder(const settings& run) {
  return !run.model_dir.empty() && fs::path(run.export_file).filename() == weights_name;
}

void check_export_folder(const settings& run) {
  const fs::path file = fs::path(run.export_file).replace_filename(config_name);
  if (std::error_code ignored;
      fs::equivalent(file, fs::path(run.model_dir) / config_name, ignored)) {
    throw std::runtime_error("--export would overwrite the model in '" + run.model_dir +
                             "'; give --export another folder");
  }
  if (std::error_code ignored; !fs::exists(file, ignored)) {
    return;
  }
  const json config = json::parse(std::ifstream(file), nullptr, false);
  if (!config.contains("model_type") || config["model_type"] != "gpt2") {
    throw std::runtime_error("--export would overwrite '" + file.string() +
                             "', which is not a GPT-2's; give --export another folder");
  }
}

void complete_export(const settings& run) {
  const fs::path from = run.model_dir;
  const fs::path to = fs::path(run.export_file).parent_path();
  for (const char* name : companions) {
    if (fs::exists(from / name)) {
      replace_file(to / name, contents_of(from / name));
    }
  }
  json config = read_object(from / config_name);
  config["architectures"] = json::array({"GPT2LMHeadModel"});
  // transformers converts the weights to this type as it loads them. Version 4 has the longer key.
  const json types = {{"fp32", "float32"}, {"bf16", "bfloat16"}, {"fp16", "float16"}};
  config["dtype"] = config["torch_dtype"] = types.at(run.export_type);
  replace_file(to / config_name, config.dump(2) + '\n');
}

}  // namespace train_gpt
