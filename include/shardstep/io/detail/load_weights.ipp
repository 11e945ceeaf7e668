#pragma once

// Loading weights alone: each rank plans what to read of its own slices, and then reads it.

#include <cstddef>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/io/detail/frozen_folder.hpp>
#include <shardstep/io/detail/weight_files.hpp>
#include <shardstep/io/weights.hpp>

namespace shardstep::detail {

struct planned_weights {
  loaded_weights report;
  /// Whether some elements are to keep the values that they have.
  bool is_partial = false;
  std::vector<std::string> warnings{};
  read_plan plan{};
};

/// A frozen tensor that is left out never learns. If the file has one of its shape to spare, that
/// is likely the same tensor under another name.
template <class Stored>
std::vector<std::string> likely_misnamed(const layout& model, const by_name<Stored>& stored,
                                         const tensor_match<Stored>& match) {
  std::set<std::vector<std::size_t>> spare_shapes;
  for (const std::string& name : match.unused) {
    spare_shapes.insert(stored.at(name).shape.extents());
  }
  std::vector<std::string> names = match.missing;
  std::erase_if(names, [&](const std::string& name) {
    const tensor_spec& spec = model.tensor(model.find_tensor(name));
    return !spec.frozen || !spare_shapes.contains(spec.shape.extents());
  });
  return names;
}

/// Throws unless the options allow all that differs, and the file has at least one of the tensors.
template <class Stored>
planned_weights accept_match(const layout& model, const by_name<Stored>& stored,
                             tensor_match<Stored>& match, const std::string& path,
                             const load_weights_options& options) {
  std::vector<std::string> needed = match.missing;
  if (needed.size() < match.found.size()) {
    std::erase_if(needed, [&](const std::string& name) {
      return options.may_be_missing ? options.may_be_missing(model.tensor(model.find_tensor(name)))
                                    : options.allow_missing;
    });
  }
  if (!needed.empty()) {
    match.insist_on(needed);
  }
  match.require_no_differences(path,
                               "Change the layout, translate its names with name_in_file, or say "
                               "what is new with may_be_missing, allow_missing or may_gain_rows.");
  planned_weights planned{{match.missing, match.unused},
                          !match.missing.empty() || !match.grown.empty()};
  if (options.may_be_missing) {
    return planned;
  }
  if (const auto names = likely_misnamed(model, stored, match); !names.empty()) {
    planned.warnings.push_back(concat("shardstep: '", path, "' lacks the frozen ",
                                      list_of_names(names), ", but has tensors of ",
                                      "the same shape that were not used; check the names, and say "
                                      "with may_be_missing what is new"));
  }
  return planned;
}

inline planned_weights plan_from_checkpoint(const checkpoint_access& state, const std::string& path,
                                            const load_weights_options& options) {
  const manifest saved = read_manifest(state, path);
  found_tensors found;
  planned_weights planned;
  state.ranks.all_or_none([&] {
    tensor_match match(state.model(), saved.tensors, options.name_in_file, options.may_gain_rows);
    planned = accept_match(state.model(), saved.tensors, match, path, options);
    found = std::move(match.found);
  });
  planned.plan = verified_plan(state, path, saved, found, {weights_array});
  extend(planned.plan, plan_frozen_weights(state, path, saved, found, planned.warnings));
  return planned;
}

inline planned_weights plan_reads(const partition& split, const std::string& path,
                                  const by_name<located_entry>& located, read_plan files,
                                  const load_weights_options& options) {
  tensor_match match(split.layout(), located, options.name_in_file, options.may_gain_rows);
  planned_weights planned = accept_match(split.layout(), located, match, path, options);
  planned.plan = std::move(files);
  for (const tensor_id tensor : split.layout().tensors()) {
    if (const auto* found = match.found[index_of(tensor)]) {
      const located_entry& entry = found->second;
      if (entry.type == nullptr) {
        fail("tensor ", in_quotes(found->first), " in '", planned.plan[entry.file].path,
             "' is not F32, BF16, F16 or F64; convert the file to one of these");
      }
      const piece mine{tensor,
                       split.slice_of(tensor, split.rank()).clipped_to({0, entry.shape.size()})};
      if (!mine.range.empty()) {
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

/// Collective.
inline loaded_weights read_weights(const checkpoint_access& state, const std::string& path,
                                   const load_weights_options& options) {
  state.ranks.all_or_none([&] {
    state.await_saving();
    state.require_no_handles("load weights");
    state.require_own_weights("load weights");
    require_a_path(path, "load weights");
  });
  const std::string listing = seen_by_all(state, path, [&] { return weights_found_in(path); });
  const std::string file = chosen_file(path, listing);
  const std::vector<std::string_view> found = split(listing, '\n');
  planned_weights planned = found[0] == manifest_name ? plan_from_checkpoint(state, path, options)
                                                      : plan_from_safetensors(state, file, options);
  state.ranks.all_or_none([&] {
    if (planned.is_partial) {
      state.weights.require_initialized("load only some of the tensors");
    }
  });
  if (state.weights.is_initialized()) {
    try_read_plan(state, planned.plan);
  }
  execute_read_plan(state, std::move(planned.plan));
  state.weights.is_from_weight_file = true;
  for (const std::string_view other : std::span{found}.subspan(1)) {
    state.tell_user(
        concat("shardstep: '", path, "' has both ", found[0], " and ", other,
               "; loaded the first. If that one is stale, remove it, or name the other"));
  }
  for (const std::string& warning : planned.warnings) {
    state.tell_user(warning);
  }
  return std::move(planned.report);
}

SHARDSTEP_DETAIL_BODY loaded_weights load_weights_into(engine& optimizer,
                                                       const std::filesystem::path& path,
                                                       const load_weights_options& options) {
  optimizer.adopt_provisional_weights();
  const checkpoint_access state(optimizer);
  const std::string normal = normal_path(path);
  loaded_weights loaded = state.ranks.call(
      {operation::load_weights, 0, checksum(normal, options.allow_missing ? 1 : 0)},
      [&] { return read_weights(state, normal, options); });
  optimizer.files.after_loading(loaded.missing);
  return loaded;
}

}  // namespace shardstep::detail
