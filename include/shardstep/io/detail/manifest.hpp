#pragma once

// A checkpoint's manifest.json. docs/checkpoint-format.md describes it.

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/detail/file/folders.hpp>
#include <shardstep/io/detail/checksums.hpp>
#include <shardstep/io/detail/json.hpp>
#include <shardstep/io/detail/safetensors.hpp>
#include <shardstep/zero/detail/engine/checkpoint_access.hpp>

namespace shardstep::detail {

/// The version that is written. All from 1 up to it are read.
inline constexpr long checkpoint_version = 2;
inline constexpr std::string_view manifest_name = "manifest.json";

/// `number` in this base, with zeros before it up to `width` digits.
inline std::string padded(std::uint64_t number, std::size_t width, int base = 10) {
  std::string digits(20, '0');
  digits.assign(digits.data(), std::to_chars(digits.data(), digits.data() + 20, number, base).ptr);
  return std::string(width - std::min(width, digits.size()), '0') + digits;
}

/// Such as "weights-00002.safetensors", "state0-00002.safetensors" or "moments-00002.safetensors".
inline std::string part_file_name(std::size_t array, std::size_t part, bool in_blocks = false) {
  const std::string states = in_blocks ? "moments" : concat("state", array - 1);
  return concat(array == weights_array ? "weights" : states, "-", padded(part, 5), ".safetensors");
}

/// Each saving rank writes one part. Element i of a tensor is in part (offset + i) / part_size.
struct stored_tensor {
  tensor_shape shape;
  bool frozen = false;
  std::size_t offset = 0;
  std::size_t part_size = 0;
  /// They mean nothing unless the manifest has `initial_lr`.
  tensor_factors factors{};

  [[nodiscard]] std::size_t part_of(std::size_t index) const {
    return (offset + index) / part_size;
  }
  [[nodiscard]] index_range elements_in(std::size_t part) const {
    const index_range held = index_range{part * part_size, (part + 1) * part_size}.clipped_to(
        {offset, offset + shape.size()});
    return {held.begin - offset, held.end - offset};
  }
};

struct stored_file {
  std::size_t bytes = 0;
  std::vector<std::uint64_t> checksums{};
};

struct manifest {
  rule_summary rule;
  training_progress progress;
  std::map<std::string, std::string> metadata;
  std::size_t parts = 0;
  /// How many bytes of a file each of its checksums covers.
  std::size_t checksum_bytes = std::size_t{64} << 20U;
  by_name<stored_tensor> tensors{};
  by_name<stored_file> files{};
  /// How trained tensors are stored: the name of a `stored_type`, or for states "moment_block".
  std::string weights_type = "fp32";
  std::string states_type = "fp32";
  // The first releases recorded none of these three.
  run_identity run{};
  /// The rate that the run's optimizer was built with.
  std::optional<double> initial_lr{};
  /// All else that shapes an update, by the names that warnings use.
  by_name<std::string> settings{};

  [[nodiscard]] std::optional<double> lr() const {
    const auto found = std::ranges::find(rule.hyperparameters, "lr", &hyperparameter::name);
    return found == rule.hyperparameters.end() ? std::nullopt : std::optional{found->value};
  }

  [[nodiscard]] bool has_moment_blocks() const { return states_type == "moment_block"; }

  /// How many files a part has. Moment blocks hold both states, as one array.
  [[nodiscard]] std::size_t arrays() const {
    return 1 + (has_moment_blocks() ? 1 : rule.state_count);
  }
  [[nodiscard]] std::string file_name(std::size_t array, std::size_t part) const {
    return part_file_name(array, part, has_moment_blocks());
  }
};

/// Such as "wte[0:4096]".
inline std::string part_key(const std::string& tensor, index_range elements) {
  return concat(tensor, "[", elements.begin, ":", elements.end, "]");
}

// 64-bit values are written in hexadecimal, since many readers of JSON keep only 53 bits.

inline constexpr std::size_t hex_digits = 16;

inline std::string to_hex(std::uint64_t value) { return padded(value, hex_digits, 16); }

inline std::uint64_t from_hex(const json_view& value) {
  const std::string digits = value.text();
  std::uint64_t number = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  if (to_hex(number) != digits) {
    value.refuse("is not 16 hexadecimal digits");
  }
  return number;
}

// In every version a manifest starts with these two, so that any release can tell a damaged one
// from a newer one. The checksum is that of all that follows its digits.
inline constexpr std::string_view before_checksum = R"({"checksum": ")";
inline constexpr std::string_view before_version = R"(", "version": )";
inline constexpr std::size_t checksummed_from = before_checksum.size() + hex_digits;

inline std::string checksum_of_manifest(std::string_view text) {
  return to_hex(xxh3(as_bytes(std::span{text.substr(checksummed_from)})));
}

/// From the start of a manifest.
inline long claimed_version(std::string_view text, const std::string& path) {
  if (text.size() < checksummed_from || !text.starts_with(before_checksum) ||
      !text.substr(checksummed_from).starts_with(before_version)) {
    refuse_impostor(path, text);
    fail_damaged(path, "it does not start as a checkpoint's manifest does");
  }
  return leading_count(text.substr(checksummed_from + before_version.size())).value_or(0);
}

inline void require_known_version(long version, const std::string& path) {
  if (version < 1 || version > checkpoint_version) {
    fail<io_error>("'", path, "' has format version ", version,
                   ", and this release reads up to version ", checkpoint_version,
                   "; load it with a newer shardstep");
  }
}

/// Throws unless `text` is as it was written, by a release that this one can read.
inline void check_seal(std::string_view text, const std::string& path) {
  const long version = claimed_version(text, path);
  if (text.substr(before_checksum.size(), hex_digits) != checksum_of_manifest(text)) {
    fail_damaged(path, "it claims format version ", version, " but does not match its checksum");
  }
  require_known_version(version, path);
}

/// An object with a member on each line, each made by `record_of` and dropped again.
template <class Map, class RecordOf>
void append_list(std::string& text, const char* key, const Map& members, RecordOf record_of) {
  text += concat(",\n\"", key, "\": {");
  const char* separator = "\n  ";
  for (const auto& [name, member] : members) {
    text += concat(std::exchange(separator, ",\n  "), json(name).dump(), ": ",
                   record_of(member).dump());
  }
  text += "}";
}

inline std::string format_manifest(const manifest& saved) {
  json hyperparameters = json::object();
  for (const auto& [name, value] : saved.rule.hyperparameters) {
    hyperparameters[name] = value;
  }
  json scaler;
  if (const std::optional<loss_scaler_state>& state = saved.progress.scaler) {
    scaler = {{"scale", state->scale},
              {"overflows_left", state->overflows_left},
              {"clean_steps", state->clean_steps}};
  }
  std::string text = concat(before_checksum, to_hex(0), before_version, checkpoint_version);
  const auto append_field = [&](const char* key, const json& value) {
    text += concat(",\n\"", key, "\": ", value.dump());
  };
  append_field("format", "shardstep checkpoint");
  append_field("rule", saved.rule.name);
  append_field("states", saved.rule.state_count);
  append_field("weights_type", saved.weights_type);
  append_field("states_type", saved.states_type);
  append_field("hyperparameters", hyperparameters);
  append_field("step", saved.progress.steps);
  append_field("loss_scaler", scaler);
  append_field("rounding_seed", to_hex(saved.progress.rounding_seed));
  append_field("run", {{"id", to_hex(saved.run.id)}, {"began_unnamed", saved.run.began_unnamed}});
  append_field("initial_lr", saved.initial_lr.value_or(0));
  append_field("settings", saved.settings);
  append_field("parts", saved.parts);
  append_field("checksum_bytes", saved.checksum_bytes);
  append_list(text, "metadata", saved.metadata,
              [](const std::string& value) { return json(value); });
  append_list(text, "tensors", saved.tensors, [](const stored_tensor& tensor) {
    return json{{"shape", tensor.shape.extents()},
                {"frozen", tensor.frozen},
                {"offset", tensor.offset},
                {"part_size", tensor.part_size},
                {"lr_factor", tensor.factors.lr_factor},
                {"decay_factor", tensor.factors.decay_factor}};
  });
  append_list(text, "files", saved.files, [](const stored_file& file) {
    std::vector<std::string> sums(file.checksums.size());
    std::transform(file.checksums.begin(), file.checksums.end(), sums.begin(), to_hex);
    return json{{"bytes", file.bytes}, {"checksums", sums}};
  });
  text += "}\n";
  text.replace(before_checksum.size(), hex_digits, checksum_of_manifest(text));
  return text;
}

inline training_progress parse_progress(const json_view& top) {
  training_progress progress{static_cast<std::int64_t>(top["step"].count()),
                             from_hex(top["rounding_seed"])};
  if (const json_view scaler = top["loss_scaler"]; !scaler.is_null()) {
    progress.scaler = {
        scaler["scale"].number(),
        static_cast<int>(std::min<std::size_t>(scaler["overflows_left"].count(), INT_MAX)),
        static_cast<std::int64_t>(scaler["clean_steps"].count())};
  }
  return progress;
}

/// Afterwards every element is in a part, and the files are exactly those that `file_name`
/// gives. No name from the manifest is ever opened, so none can lead out of its folder.
inline void check_consistency(const manifest& saved, const std::string& path) {
  const std::size_t arrays = saved.arrays();
  if (saved.parts == 0 || saved.checksum_bytes == 0 || saved.files.size() % saved.parts != 0 ||
      saved.files.size() / saved.parts != arrays) {
    fail_damaged(path, "it lists ", saved.files.size(), " files for ", saved.parts, " parts of ",
                 arrays, " arrays, in stretches of ", saved.checksum_bytes, " bytes");
  }
  for (std::size_t number = 0; number < saved.files.size(); ++number) {
    const std::string name = saved.file_name(number / saved.parts, number % saved.parts);
    const auto file = saved.files.find(name);
    if (file == saved.files.end() || file->second.checksums.empty() ||
        file->second.checksums.size() != divide_up(file->second.bytes, saved.checksum_bytes)) {
      fail_damaged(path, "it does not list '", name, "' with a checksum for each stretch");
    }
  }
  for (const auto& [name, tensor] : saved.tensors) {
    const std::size_t size = tensor.shape.size();
    if (size > 0 && (tensor.part_size == 0 || tensor.part_of(size - 1) >= saved.parts)) {
      fail_damaged(path, "tensor ", in_quotes(name), " lies outside its ", saved.parts, " parts");
    }
    if (saved.has_moment_blocks() &&
        (saved.rule.state_count != 2 ||
         (tensor.offset | tensor.part_size) % moment_block::size != 0)) {
      fail_damaged(path, "the states of tensor ", in_quotes(name), " are not whole moment blocks");
    }
  }
}

/// It does not verify the checksum; call `check_seal` first.
inline manifest parse_manifest(std::string_view text, const std::string& path) {
  manifest saved;
  const auto take_metadata = [&](std::string key, const json_view& value) {
    add_once(saved.metadata, std::move(key), value.text(), value);
  };
  const auto take_tensor = [&](std::string name, const json_view& record) {
    const auto factor = [&](const char* key) {
      return record.has(key) ? record[key].number() : 1.0;
    };
    add_once(saved.tensors, std::move(name),
             {record["shape"].shape(),
              record["frozen"].flag(),
              record["offset"].count(),
              record["part_size"].count(),
              {factor("lr_factor"), factor("decay_factor")}},
             record);
  };
  const auto take_file = [&](std::string name, const json_view& record) {
    stored_file file{record["bytes"].count()};
    record["checksums"].for_each_item(
        [&](const json_view& sum) { file.checksums.push_back(from_hex(sum)); });
    add_once(saved.files, std::move(name), std::move(file), record);
  };
  const json document = parse_json(
      std::string{text}, path,
      {{"metadata", take_metadata}, {"tensors", take_tensor}, {"files", take_file}}, longest_json);

  const json_view top{document, path, "the manifest"};
  saved.rule = {top["rule"].text(), top["states"].count()};
  if (top["version"].count() >= 2) {
    saved.weights_type = top["weights_type"].text();
    saved.states_type = top["states_type"].text();
  }
  top["hyperparameters"].for_each_member([&](const std::string& name, const json_view& value) {
    saved.rule.hyperparameters.push_back({name, value.number()});
  });
  if (top.has("run")) {
    saved.run = {from_hex(top["run"]["id"]), top["run"]["began_unnamed"].flag()};
    saved.initial_lr = top["initial_lr"].number();
    top["settings"].for_each_member([&](const std::string& name, const json_view& value) {
      saved.settings[name] = value.text();
    });
  }
  saved.progress = parse_progress(top);
  saved.parts = top["parts"].count();
  saved.checksum_bytes = top["checksum_bytes"].count();
  check_consistency(saved, path);
  return saved;
}

/// The text of a checkpoint's manifest, once it has passed `check_seal`.
inline std::string read_manifest_text(const std::string& checkpoint) {
  file_reader file(path_in(checkpoint, manifest_name));
  if (file.size() > longest_json) {  // A later version may allow that.
    require_known_version(claimed_version(read_json_text(file, 0, 64), file.path()), file.path());
  }
  std::string text = read_json_text(file, 0, file.size());
  check_seal(text, file.path());
  return text;
}

}  // namespace shardstep::detail
