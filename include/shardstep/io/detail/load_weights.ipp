#pragma once

// Loading weights alone: each rank plans what to read of its own slices, and then reads it.

#include <algorithm>
#include <array>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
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
  planned.plan = verified_plan(state, path, saved, *match, {weights_array});
  return planned;
}

/// A tensor of one safetensors file among several.
struct located_entry : safetensors_entry {
  std::size_t file = 0;
};

/// Reads the headers of `path`, or of the files of its `index`, and adds those files to `plan`.
inline by_name<located_entry> locate_tensors(const std::string& path, std::string index,
                                             read_plan& plan) {
  const bool is_index = path.ends_with(".json");
  by_name<std::vector<std::string>> names_in_file;
  if (is_index) {
    for (const auto& [name, file] : parse_safetensors_index(std::move(index), path)) {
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

inline planned_weights plan_reads(const partition& split, const std::string& path,
                                  const by_name<located_entry>& located, read_plan files,
                                  const load_weights_options& options) {
  planned_weights planned{{}, std::move(files)};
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

/// Collective.
inline planned_weights plan_from_safetensors(const checkpoint_access& state,
                                             const std::string& path,
                                             const load_weights_options& options) {
  std::string index =
      path.ends_with(".json") ? seen_by_all(state, path, [&] { return read_json_text(path); }) : "";
  read_plan files;
  by_name<located_entry> located;
  state.ranks.all_or_none([&] { located = locate_tensors(path, std::move(index), files); });
  for (const planned_file& file : files) {
    require_same_contents(state, file.path);
  }
  planned_weights planned;
  state.ranks.all_or_none(
      [&] { planned = plan_reads(state.split(), path, located, std::move(files), options); });
  return planned;
}

/// The names under which a folder may hold weights. The first that is there is the one that counts.
inline constexpr std::array<std::string_view, 3> names_of_weights{
    manifest_name, "model.safetensors", "model.safetensors.index.json"};

/// Those of them that `folder` has, a line each; "." if it is a file.
inline std::string weights_found_in(const std::string& folder) {
  if (type_of(folder) != std::filesystem::file_type::directory) {
    return ".";
  }
  std::string found;
  for (const std::string_view name : names_of_weights) {
    refuse_broken_link(path_in(folder, name));
    found += is_present(path_in(folder, name)) ? concat(name, "\n") : "";
  }
  return found;
}

/// Collective.
inline loaded_weights read_weights(const checkpoint_access& state, const std::string& path,
                                   const load_weights_options& options) {
  state.ranks.all_or_none([&] {
    state.require_no_handles("load weights");
    state.require_own_weights("load weights");
    require_a_path(path, "load weights");
  });
  const std::string listing = seen_by_all(state, path, [&] { return weights_found_in(path); });
  const std::vector<std::string_view> found = split(listing, '\n');
  if (found.empty()) {
    fail("'", path, "' has no model.safetensors, model.safetensors.index.json or ", manifest_name,
         "; name a safetensors file, an index, or one checkpoint");
  }
  planned_weights planned =
      found[0] == manifest_name
          ? plan_from_checkpoint(state, path, options)
          : plan_from_safetensors(state, found[0] == "." ? path : path_in(path, found[0]), options);
  state.ranks.all_or_none([&] {
    if (!planned.report.missing.empty()) {
      state.weights.require_initialized("load only some of the tensors");
    }
  });
  if (state.weights.is_initialized()) {
    try_read_plan(state, planned.plan);
  }
  execute_read_plan(state, std::move(planned.plan));
  for (const std::string_view other : std::span{found}.subspan(1)) {
    state.tell_user(
        concat("shardstep: '", path, "' has both ", found[0], " and ", other,
               "; loaded the first. If that one is stale, remove it, or name the other"));
  }
  return std::move(planned.report);
}

SHARDSTEP_DETAIL_BODY loaded_weights load_weights_into(engine& optimizer,
                                                       const std::filesystem::path& path,
                                                       const load_weights_options& options) {
  optimizer.adopt_provisional_weights();
  const checkpoint_access state(optimizer);
  const std::string normal = normal_path(path);
  return state.ranks.call(
      {operation::load_weights, 0, checksum(normal, options.allow_missing ? 1 : 0)},
      [&] { return read_weights(state, normal, options); });
}

}  // namespace shardstep::detail
