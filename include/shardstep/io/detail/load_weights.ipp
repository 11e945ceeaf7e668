#pragma once

// Loading weights alone: each rank plans what to read of its own slices, and then reads it.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/checkpoint_reader.hpp>
#include <shardstep/io/detail/read_plan.hpp>
#include <shardstep/io/detail/tensor_match.hpp>
#include <shardstep/io/weights.hpp>

namespace shardstep::detail {

struct planned_weights {
  loaded_weights report;
  read_plan plan{};
};

template <class Stored>
loaded_weights accept_match(tensor_match<Stored>& match, const std::string& path,
                            const load_weights_options& options) {
  if (!match.missing.empty() &&
      (!options.allow_missing || match.missing.size() == match.found.size())) {
    match.insist_on_all();
  }
  match.require_no_differences(path,
                               "Change the layout, translate its names with name_in_file, or set "
                               "allow_missing if some tensors are new.");
  return {std::move(match.missing), std::move(match.unused)};
}

inline planned_weights plan_from_checkpoint(const checkpoint_access& state, const std::string& path,
                                            const load_weights_options& options) {
  const manifest saved = read_manifest(state, path);
  std::optional<tensor_match<stored_tensor>> match;
  planned_weights planned;
  state.ranks.all_or_none([&] {
    planned.report = accept_match(match.emplace(state.model(), saved.tensors, options.name_in_file),
                                  path, options);
  });
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `all_or_none` has returned
  planned.plan = verified_plan(state, path, saved, *match, weights_array + 1);
  return planned;
}

/// A tensor of one safetensors file among several.
struct located_entry : safetensors_entry {
  std::size_t file = 0;
};

/// Reads the headers of `path`, or of the files of its index, and adds those files to `plan`.
inline by_name<located_entry> locate_tensors(const std::string& path, read_plan& plan) {
  const bool is_index = path.ends_with(".json");
  by_name<std::vector<std::string>> names_in_file;
  if (is_index) {
    for (const auto& [name, file] : parse_safetensors_index(read_json_text(path), path)) {
      names_in_file[path_in(parent_of(path), file)].push_back(name);
    }
  } else {
    names_in_file[path] = {};
  }

  by_name<located_entry> located;
  for (const auto& [file_path, names] : names_in_file) {
    file_reader file(file_path);
    const file_stamp stamp = file.stamp();
    by_name<safetensors_entry> entries = read_safetensors_header(file);
    for (const std::string& name : names) {
      if (!entries.contains(name)) {
        fail_damaged(file_path, "it lacks ", in_quotes(name), ", which its index lists");
      }
    }
    for (auto& [name, entry] : entries) {
      if (!is_index || std::binary_search(names.begin(), names.end(), name)) {
        located[name] = {std::move(entry), plan.size()};
      }
    }
    plan.push_back({file_path, stamp});
  }
  return located;
}

inline planned_weights plan_from_safetensors(const partition& split, const std::string& path,
                                             const load_weights_options& options) {
  planned_weights planned;
  const by_name<located_entry> located = locate_tensors(path, planned.plan);
  tensor_match match(split.layout(), located, options.name_in_file);
  planned.report = accept_match(match, path, options);
  for (const tensor_id tensor : split.layout().tensors()) {
    if (const auto* found = match.found[index_of(tensor)]) {
      const located_entry& entry = found->second;
      if (entry.type == nullptr) {
        fail("tensor ", in_quotes(found->first), " in '", planned.plan[entry.file].path,
             "' is not F32, BF16, F16 or F64; convert the file to one of these");
      }
      if (const piece mine{tensor, split.slice_of(tensor, split.rank())}; !mine.range.empty()) {
        planned.plan[entry.file].reads.push_back(plan_read(weights_array, mine, entry, 0));
      }
    }
  }
  return planned;
}

/// The file that `path` stands for, or a checkpoint's folder with a slash at its end.
inline std::string find_weights(const std::string& path) {
  require_a_path(path, "load weights");
  if (type_of(path) != std::filesystem::file_type::directory) {
    return path;
  }
  if (is_checkpoint(path)) {
    return path_in(path, "");
  }
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_present(path_in(path, name))) {
      return path_in(path, name);
    }
  }
  fail("'", path, "' has no model.safetensors, model.safetensors.index.json or ", manifest_name,
       "; name a safetensors file, an index, or one checkpoint");
}

/// Collective.
inline loaded_weights read_weights(const checkpoint_access& state, const std::string& path,
                                   const load_weights_options& options) {
  state.ranks.all_or_none([&] { state.require_no_handles("load weights"); });

  const std::string source = state.from_first_rank([&] { return find_weights(path); });
  planned_weights planned;
  if (source.ends_with('/')) {
    planned = plan_from_checkpoint(state, path, options);
  } else {
    state.ranks.all_or_none(
        [&] { planned = plan_from_safetensors(state.split(), source, options); });
  }
  state.ranks.all_or_none([&] {
    if (!planned.report.missing.empty()) {
      state.weights.require_initialized("load only some of the tensors");
    }
  });
  execute_read_plan(state, std::move(planned.plan));
  return std::move(planned.report);
}

SHARDSTEP_DETAIL_BODY loaded_weights load_weights_into(engine& optimizer,
                                                       const std::filesystem::path& path,
                                                       const load_weights_options& options) {
  const checkpoint_access state(optimizer);
  const std::string normal = normal_path(path);
  return state.ranks.call(
      {operation::load_weights, 0, checksum(normal, options.allow_missing ? 1 : 0)},
      [&] { return read_weights(state, normal, options); });
}

}  // namespace shardstep::detail
