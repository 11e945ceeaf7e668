#include "tiny_gpt2.hpp"

#include <cstring>
#include <filesystem>
#include <random>
#include <sstream>
#include <string_view>
#include <utility>

namespace train_gpt::testing {
namespace {

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

/// The list of numbers that follows the first `key` at or after `from`.
std::vector<std::size_t> list_after(const std::string& json, const std::string& key,
                                    std::size_t from) {
  std::istringstream list(json.substr(json.find('[', json.find(key, from))));
  std::vector<std::size_t> numbers;
  for (char mark = 0; list >> mark && mark != ']';) {
    list >> numbers.emplace_back();
  }
  return numbers;
}

}  // namespace

tiny_gpt2::tiny_gpt2(const std::string& prefix)
    : config{{"model_type", R"("gpt2")"},
             {"vocab_size", std::to_string(vocabulary)},
             {"n_positions", "12"},
             {"n_embd", "6"},
             {"n_head", "2"},
             {"n_layer", "2"},
             {"n_inner", "null"},
             {"layer_norm_epsilon", "1e-05"},
             {"resid_pdrop", "0.1"},
             {"activation_function", R"("gelu_new")"}} {
  std::mt19937 bits(1);
  const auto add = [&](const std::string& name, const std::vector<std::size_t>& shape) {
    std::vector<float> values(shape.front() * (shape.size() == 2 ? shape.back() : 1));
    for (float& value : values) {
      value = (static_cast<float>(bits() % 2001) / 1000) - 1;
    }
    tensors[prefix + name] = {shape, values};
  };
  const auto add_layer = [&](const std::string& name, const std::vector<std::size_t>& shape) {
    add(name + ".weight", shape);
    add(name + ".bias", {shape.back()});
  };
  add("wte.weight", {vocabulary, 6});
  add("wpe.weight", {12, 6});
  add_layer("ln_f", {6});
  for (const std::string block : {"h.0", "h.1"}) {
    add_layer(block + ".ln_1", {6});
    add_layer(block + ".attn.c_attn", {6, 18});
    add_layer(block + ".attn.c_proj", {6, 6});
    add_layer(block + ".ln_2", {6});
    add_layer(block + ".mlp.c_fc", {6, 24});
    add_layer(block + ".mlp.c_proj", {24, 6});
  }
}

void tiny_gpt2::write(const workspace& here, const std::string& folder) const {
  std::filesystem::create_directory(here.path() / folder);
  std::ostringstream keys;
  for (char mark = '{'; const auto& [key, value] : config) {
    keys << std::exchange(mark, ',') << '"' << key << "\": " << value;
  }
  here.write(folder + "/config.json", keys.str() + '}');

  std::ostringstream header;
  std::string data;
  for (char mark = '{'; const auto& [name, tensor] : tensors) {
    header << std::exchange(mark, ',') << '"' << name << R"(":{"dtype":"F32","shape":)";
    for (char before = '['; const std::size_t extent : tensor.shape) {
      header << std::exchange(before, ',') << extent;
    }
    header << R"(],"data_offsets":[)" << data.size() << ',';
    data += bytes_of(tensor.values);
    header << data.size() << "]}";
  }
  header << '}';
  here.write(folder + "/model.safetensors",
             bytes_of<std::uint64_t>({header.str().size()}) + header.str() + data);
}

std::map<std::string, stored_tensor> read_tensors(const std::string& contents) {
  std::uint64_t length = 0;
  std::memcpy(&length, contents.substr(0, sizeof length).data(), sizeof length);
  const std::string header = contents.substr(sizeof length, length);
  const std::string data = contents.substr(sizeof length + length);

  constexpr std::string_view after_name = R"(":{"dtype":"F32")";
  std::map<std::string, stored_tensor> tensors;
  for (std::size_t end = 0; (end = header.find(after_name, end + 1)) != std::string::npos;) {
    const std::size_t start = header.rfind('"', end - 1) + 1;
    const std::vector<std::size_t> offsets = list_after(header, "data_offsets", end);
    const std::string bytes = data.substr(offsets.at(0), offsets.at(1) - offsets.at(0));
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    tensors[header.substr(start, end - start)] = {list_after(header, "shape", end), values};
  }
  return tensors;
}

reference_gpt reference_with(const std::map<std::string, stored_tensor>& tensors) {
  constexpr std::string_view prefix = "transformer.";
  reference_gpt model{.tensors = {}, .layers = 2, .heads = 2};
  for (const auto& [name, tensor] : tensors) {
    model.tensors[name.substr(name.starts_with(prefix) ? prefix.size() : 0)].assign(
        tensor.values.begin(), tensor.values.end());
  }
  return model;
}

std::string token_file(const std::vector<std::uint32_t>& ids) {
  return "\x89TOKENS1" + bytes_of<std::uint64_t>({ids.size()}) + bytes_of(ids);
}

}  // namespace train_gpt::testing
