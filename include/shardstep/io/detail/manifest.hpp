#pragma once

// A checkpoint's manifest.json. docs/checkpoint-format.md describes it.

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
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
inline constexpr long checkpoint_version = 3;
inline constexpr std::string_view manifest_name = "manifest.json";

/// `number` in this base, with zeros before it up to `width` digits.
inline std::string padded(std::uint64_t number, std::size_t width, int base = 10) {
  std::string digits(20, '0');
  digits.assign(digits.data(), std::to_chars(digits.data(), digits.data() + 20, number, base).ptr);
  return std::string(width - std::min(width, digits.size()), '0') + digits;
}

/// Such as "weights-00002.safetensors" or "state0-00002.safetensors".
inline std::string part_file_name(std::size_t array, std::size_t part) {
  const auto named = [&](const auto& name) {
    return concat(name, "-", padded(part, 5), ".safetensors");
  };
  switch (array) {
    case weights_array:
      return named("weights");
    case moments_array:
      return named("moments");
    case ema_array:
      return named("ema");
    default:
      return named(concat("state", array - 1));
  }
}

/// Each saving rank writes one part. Element i of a tensor is in part (offset + i) / part_size.
struct stored_tensor {
  tensor_shape shape;
  bool frozen = false;
  std::size_t offset = 0;
  std::size_t part_size = 0;
  /// They mean nothing unless its group has `initial_lr`.
  tensor_factors factors{};
  std::size_t group = 0;
  /// The updates that left it alone.
  std::int64_t missed_steps = 0;
  /// How Muon read it, in words.
  std::string matrix = describe(matrix_form{});
  bool keep_fp32 = false;
  /// Whether its weights are in the frozen folder, and not in the checkpoint's own files.
  bool is_apart = false;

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

struct stored_group {
  rule_summary rule;
  /// The name of a `stored_type`, or "moment_block".
  std::string states_type = "fp32";
  /// The rate that the run's optimizer was built with. The first releases did not record it.
  std::optional<double> initial_lr{};

  [[nodiscard]] std::optional<double> lr() const {
    const auto found = std::ranges::find(rule.hyperparameters, "lr", &hyperparameter::name);
    return found == rule.hyperparameters.end() ? std::nullopt : std::optional{found->value};
  }

  [[nodiscard]] bool has_moment_blocks() const { return states_type == "moment_block"; }
  /// The states that have an array each.
  [[nodiscard]] std::size_t plain_states() const {
    return has_moment_blocks() ? 0 : rule.state_count;
  }
};

/// Such as "muon (states: 1), adamw (states: 2)".
inline std::string describe_rules(const std::vector<stored_group>& groups) {
  std::string text;
  for (const stored_group& group : groups) {
    text += concat(text.empty() ? "" : ", ", group.rule.name, " (states: ", group.rule.state_count,
                   ")");
  }
  return text;
}

struct manifest {
  /// There is at least one.
  std::vector<stored_group> groups;
  training_progress progress;
  std::map<std::string, std::string> metadata;
  std::size_t parts = 0;
  /// How many bytes of a file each of its checksums covers.
  std::size_t checksum_bytes = std::size_t{64} << 20U;
  by_name<stored_tensor> tensors{};
  by_name<stored_file> files{};
  /// How the weights of trained tensors are stored: the name of a `stored_type`.
  std::string weights_type = "fp32";
  // The first releases recorded neither of these two.
  run_identity run{};
  /// All else that shapes an update, by the names that warnings use.
  by_name<std::string> settings{};
  /// That of the tensors that are apart. The frozen folder's own manifest has it too.
  std::optional<std::uint64_t> frozen_digest{};

  [[nodiscard]] std::size_t most_plain_states() const {
    return std::ranges::max(groups, {}, &stored_group::plain_states).plain_states();
  }

  /// The arrays, in ascending order. A part has a file for each.
  [[nodiscard]] std::vector<std::size_t> arrays() const {
    std::vector<std::size_t> all(1 + most_plain_states());
    std::iota(all.begin(), all.end(), weights_array);
    if (std::ranges::any_of(groups, &stored_group::has_moment_blocks)) {
      all.push_back(moments_array);
    }
    if (progress.ema_updates > 0) {
      all.push_back(ema_array);
    }
    return all;
  }

  /// Whether one of those has values of a tensor.
  [[nodiscard]] bool holds(std::size_t array, const stored_tensor& tensor) const {
    const stored_group& group = groups[tensor.group];
    const bool is_its_state =
        array == moments_array ? group.has_moment_blocks() : array <= group.plain_states();
    return array == weights_array ? !tensor.is_apart
                                  : !tensor.frozen && (array == ema_array || is_its_state);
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

inline json record_of_group(const stored_group& group) {
  json hyperparameters = json::object();
  for (const auto& [name, value] : group.rule.hyperparameters) {
    hyperparameters[name] = value;
  }
  return {{"rule", group.rule.name},
          {"states", group.rule.state_count},
          {"states_type", group.states_type},
          {"hyperparameters", hyperparameters},
          {"initial_lr", group.initial_lr.value_or(0)}};
}

inline std::string format_manifest(const manifest& saved) {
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
  const json first_group = record_of_group(saved.groups[0]);
  for (const auto& field : first_group.items()) {
    append_field(field.key().c_str(), field.value());
  }
  json other_groups = json::array();
  for (const stored_group& group : std::span{saved.groups}.subspan(1)) {
    other_groups.push_back(record_of_group(group));
  }
  append_field("other_groups", other_groups);
  append_field("weights_type", saved.weights_type);
  append_field("ema_updates", saved.progress.ema_updates);
  append_field("step", saved.progress.steps);
  append_field("loss_scaler", scaler);
  append_field("rounding_seed", to_hex(saved.progress.rounding_seed));
  append_field("run", {{"id", to_hex(saved.run.id)}, {"began_unnamed", saved.run.began_unnamed}});
  append_field("settings", saved.settings);
  if (saved.frozen_digest) {
    append_field("frozen_digest", to_hex(*saved.frozen_digest));
  }
  append_field("parts", saved.parts);
  append_field("checksum_bytes", saved.checksum_bytes);
  append_list(text, "metadata", saved.metadata,
              [](const std::string& value) { return json(value); });
  append_list(text, "tensors", saved.tensors, [](const stored_tensor& tensor) {
    json record{{"shape", tensor.shape.extents()},
                {"frozen", tensor.frozen},
                {"offset", tensor.offset},
                {"part_size", tensor.part_size},
                {"lr_factor", tensor.factors.lr_factor},
                {"decay_factor", tensor.factors.decay_factor}};
    // A long list of tensors stays short if it leaves out what most have by default.
    const stored_tensor usual{};
    if (tensor.group != usual.group || tensor.missed_steps != usual.missed_steps ||
        tensor.matrix != usual.matrix) {
      record.update(json{{"group", tensor.group},
                         {"missed_steps", tensor.missed_steps},
                         {"matrix", tensor.matrix}});
    }
    if (tensor.keep_fp32) {
      record["keep_fp32"] = true;
    }
    if (tensor.is_apart) {
      record["apart"] = true;
    }
    return record;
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
  if (top.has("ema_updates")) {
    progress.ema_updates = static_cast<std::int64_t>(top["ema_updates"].count());
  }
  return progress;
}

inline stored_group parse_group(const json_view& record) {
  stored_group group{{record["rule"].text(), record["states"].count()}};
  record["hyperparameters"].for_each_member([&](const std::string& name, const json_view& value) {
    group.rule.hyperparameters.push_back({name, value.number()});
  });
  if (record.has("states_type")) {
    group.states_type = record["states_type"].text();
  }
  if (record.has("initial_lr")) {
    group.initial_lr = record["initial_lr"].number();
  }
  return group;
}

/// Afterwards every element is in a part, and the files are exactly those that `part_file_name`
/// gives. No name from the manifest is ever opened, so none can lead out of its folder.
inline void check_consistency(const manifest& saved, const std::string& path) {
  if (saved.most_plain_states() >= saved.files.size()) {
    fail_damaged(path, "it lists ", saved.files.size(), " files for the weights and ",
                 saved.most_plain_states(), " states");
  }
  const std::vector<std::size_t> arrays = saved.arrays();
  if (saved.parts == 0 || saved.checksum_bytes == 0 || saved.files.size() % saved.parts != 0 ||
      saved.files.size() / saved.parts != arrays.size()) {
    fail_damaged(path, "it lists ", saved.files.size(), " files for ", saved.parts, " parts of ",
                 arrays.size(), " arrays, in stretches of ", saved.checksum_bytes, " bytes");
  }
  for (std::size_t number = 0; number < saved.files.size(); ++number) {
    const std::string name = part_file_name(arrays[number / saved.parts], number % saved.parts);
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
    if (tensor.is_apart && (!tensor.frozen || !saved.frozen_digest)) {
      fail_damaged(path, "tensor ", in_quotes(name), " is in none of its files");
    }
    if (tensor.group >= saved.groups.size() || tensor.missed_steps < 0 ||
        tensor.missed_steps > std::max<std::int64_t>(saved.progress.steps, 0)) {
      fail_damaged(path, "tensor ", in_quotes(name), " has a group or a step that the run has not");
    }
    if (const stored_group& group = saved.groups[tensor.group];
        group.has_moment_blocks() &&
        (group.rule.state_count != 2 ||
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
    stored_tensor tensor{record["shape"].shape(),
                         record["frozen"].flag(),
                         record["offset"].count(),
                         record["part_size"].count(),
                         {factor("lr_factor"), factor("decay_factor")}};
    if (record.has("group")) {
      tensor.group = record["group"].count();
      tensor.missed_steps = static_cast<std::int64_t>(record["missed_steps"].count());
      tensor.matrix = record["matrix"].text();
    }
    tensor.keep_fp32 = record.has("keep_fp32") && record["keep_fp32"].flag();
    tensor.is_apart = record.has("apart") && record["apart"].flag();
    add_once(saved.tensors, std::move(name), std::move(tensor), record);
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
  saved.groups.push_back(parse_group(top));
  if (top["version"].count() >= 2) {
    saved.weights_type = top["weights_type"].text();
  }
  if (top.has("other_groups")) {
    top["other_groups"].for_each_item(
        [&](const json_view& record) { saved.groups.push_back(parse_group(record)); });
  }
  if (top.has("run")) {
    saved.run = {from_hex(top["run"]["id"]), top["run"]["began_unnamed"].flag()};
    top["settings"].for_each_member([&](const std::string& name, const json_view& value) {
      saved.settings[name] = value.text();
    });
  }
  if (top.has("frozen_digest")) {
    saved.frozen_digest = from_hex(top["frozen_digest"]);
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
