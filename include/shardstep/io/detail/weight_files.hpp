#pragma once

// Which file a path to weights means, and where in its files each tensor lies.

#include <algorithm>
#include <array>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/io/detail/read_plan.hpp>

namespace shardstep::detail {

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

/// The file to read, from what `weights_found_in(path)` gave. Throws if that was nothing.
inline std::string chosen_file(const std::string& path, std::string_view listing) {
  if (listing.empty()) {
    fail("'", path, "' has no model.safetensors, model.safetensors.index.json or ", manifest_name,
         "; name a safetensors file, an index, or one checkpoint, such as the first of "
         "list_checkpoints");
  }
  return listing == "." ? path : path_in(path, split(listing, '\n')[0]);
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

}  // namespace shardstep::detail
