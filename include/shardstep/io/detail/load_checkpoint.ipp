#pragma once

// Resuming: a checkpoint is found and verified in full, and only then read into the optimizer.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <shardstep/io/checkpoints.hpp>
#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/checkpoint_reader.hpp>
#include <shardstep/io/detail/frozen_folder.hpp>
#include <shardstep/io/detail/model_changes.hpp>
#include <shardstep/io/detail/run_settings.hpp>

namespace shardstep {
namespace detail {

struct verified_checkpoint {
  loaded_checkpoint report;
  training_progress progress;
  std::vector<stored_group> groups;
  /// By `index_of` a tensor.
  std::vector<inheritance> tensors;
  std::vector<std::string> missing;
  run_identity run;
  std::size_t sum_group;
  read_plan plan;
};

/// Collective. It changes nothing.
inline verified_checkpoint verify_checkpoint(const checkpoint_access& state,
                                             const std::string& path, const load_options& options) {
  manifest saved = read_manifest(state, path);
  model_changes changes(state, path, saved, options.allow_changes);
  if (!changes.match.missing.empty() || !changes.match.grown.empty()) {
    state.weights.require_initialized("resume with new tensors or rows");
    state.require_own_weights("resume with new tensors or rows");
  }
  std::vector<std::size_t> arrays = saved.arrays();
  if (state.ema == nullptr) {
    std::erase(arrays, ema_array);
  }
  const auto still_applies = [&](std::size_t array, tensor_id tensor) {
    const inheritance& gets = changes.tensors[index_of(tensor)];
    return array == weights_array ||
           (array == ema_array ? gets.with_average : gets.with_states) > 0;
  };
  // Not in the braces below: GCC 12 destroys an inner aggregate twice if a later member throws.
  read_plan plan = verified_plan(state, path, saved, changes.match.found, arrays, still_applies);
  extend(plan, plan_frozen_weights(state, path, saved, changes.match.found, changes.warnings));
  // A base model that the caller has chosen must not give way to another in silence.
  if (saved.frozen_digest && state.weights.is_from_weight_file && changes.match.unused.empty() &&
      changes.match.grown.empty() && digest_of_frozen(state, saved) != saved.frozen_digest) {
    changes.warnings.push_back(
        concat("shardstep: '", path, "' was saved with other frozen weights than ",
               "those that load_weights gave; going on with the saved ones"));
  }
  saved.groups = std::move(changes.groups);
  const settings_comparison settings(state, path, saved);
  loaded_checkpoint report{path, saved.progress.steps, std::move(saved.metadata),
                           std::move(changes.warnings)};
  report.warnings.insert(report.warnings.end(), settings.warnings.begin(), settings.warnings.end());
  // A run in bf16 that goes on in bf16 saved no weight out of range, short of diverging to 10^38.
  const format working = state.optimizer.formats().working;
  if (working == format::fp16 ||
      !saved.settings[precision_setting].starts_with(format_name(working))) {
    try_read_plan(state, plan);
  }
  const run_identity run = run_that_follows(saved);
  return {std::move(report),
          saved.progress,
          std::move(saved.groups),
          std::move(changes.tensors),
          std::move(changes.match.missing),
          run,
          settings.sum_group,
          std::move(plan)};
}

/// Sets this rank's slices of what the checkpoint did not have for a trained tensor: states to
/// zero, and the average to the weights.
inline void start_afresh(const checkpoint_access& state, tensor_id tensor, const inheritance& got) {
  const tensor_spec& spec = state.model().tensor(tensor);
  const index_range mine = state.split().slice_of(tensor, state.split().rank());
  std::vector<float> values;
  for_each_chunk(
      mine.clipped_to({got.with_states, spec.size()}), values_per_copy, [&](index_range part) {
        values.assign(part.size(), 0.0F);
        for (std::size_t k = state.optimizer.rules()[spec.group].bytes.state_count; k-- > 0;) {
          state.states.write_held(k, {tensor, part}, values);
        }
      });
  const std::size_t averaged = state.ema != nullptr ? spec.size() : got.with_average;
  for_each_chunk(mine.clipped_to({got.with_average, averaged}), values_per_copy,
                 [&](index_range part) {
                   values.resize(part.size());
                   state.weights.arrays.read({tensor, part}, values);
                   state.ema->array.write({tensor, part}, values);
                 });
}

/// For a folder with no checkpoint under its saved name, from which a job will start afresh.
inline void tell_of_renamed_checkpoint(const std::string& folder) {
  for (const std::string& name :
       is_present(folder) ? names_in(folder) : std::vector<std::string>{}) {
    const std::string path = path_in(folder, name);
    if (std::error_code ignored; !name.ends_with(draft_suffix) &&
                                 !name.starts_with(frozen_prefix) &&
                                 std::filesystem::exists(path_in(path, manifest_name), ignored)) {
      print_line(concat("shardstep: not resuming from '", path,
                        "', since a save would not name it ",
                        "so; to go on from it, call load_checkpoint"));
      return;
    }
  }
}

/// Collective. It tries an older checkpoint only when a later one is damaged; any other error is
/// thrown. It returns nothing if `folder` has no checkpoint, not even a damaged one.
inline std::optional<verified_checkpoint> verify_latest(const checkpoint_access& state,
                                                        const std::string& folder,
                                                        const load_options& options) {
  const std::string candidates = seen_by_all(state, folder, [&] {
    std::string paths;
    for (const listed_checkpoint& listed : checkpoints_in(folder)) {
      paths += listed.is_draft ? "" : listed.path + '\0';
    }
    const bool is_one = is_checkpoint(folder) ||
                        is_present(path_in(folder, part_file_name(weights_array, 0))) ||
                        is_checkpoint_name(std::filesystem::path(folder).filename().string());
    return paths.empty() && is_one ? folder : paths;
  });
  std::vector<std::string> faults;
  for (const std::string_view path : split(candidates, '\0')) {
    try {
      verified_checkpoint good = verify_checkpoint(state, std::string{path}, options);
      for (const std::string& fault : faults) {
        good.report.warnings.push_back(concat(fault, ". Falling back to '", path, "'."));
      }
      const std::string other = state.from_first_rank(
          [&] { return checkpoint_of_another_run(folder, good.run, SIZE_MAX); });
      if (!other.empty()) {
        good.report.warnings.push_back(
            concat(describe_sharing(folder, other), "; resuming from '", path,
                   "', the latest. If that is not this job's, name one with load_checkpoint"));
      }
      return good;
    } catch (const damaged_file_error& fault) {
      faults.emplace_back(fault.what());
      state.history().damaged.push_back(key_of_checkpoint(std::string{path}));
    }
  }
  if (!faults.empty()) {
    fail<damaged_file_error>("every checkpoint in '", folder, "' is damaged (", faults.size(),
                             " in all); to start again, move them away. The latest gave:\n",
                             faults.front());
  }
  state.on_first_rank([&] { tell_of_renamed_checkpoint(folder); });
  return std::nullopt;
}

/// Whether a path names the checkpoint to load, or a folder whose latest is wanted.
enum class which_checkpoint : std::uint8_t { named, latest };

/// Collective. As `verify_checkpoint`, for a path that the caller gave and may have mistaken.
inline verified_checkpoint verify_named(const checkpoint_access& state, const std::string& path,
                                        const load_options& options) {
  state.on_first_rank([&] {
    if (type_of(path) == std::filesystem::file_type::directory && !is_checkpoint(path) &&
        !checkpoints_in(path).empty()) {
      fail("'", path, "' is a folder of checkpoints; name one, or use load_latest_checkpoint");
    }
    if (type_of(path) == std::filesystem::file_type::regular) {
      fail_damaged(path, "a checkpoint is a folder, and load_weights reads a file of weights");
    }
  });
  return verify_checkpoint(state, path, options);
}

/// Collective. It returns nothing only for the latest of a folder that has none.
inline std::optional<loaded_checkpoint> load_verified(engine& optimizer, const std::string& path,
                                                      which_checkpoint which,
                                                      const load_options& options) {
  if (options.allow_changes) {
    optimizer.adopt_provisional_weights();
  }
  const checkpoint_access state(optimizer);
  const rule_set& rules = state.optimizer.rules();
  std::optional<verified_checkpoint> good;
  const auto prepare = [&] {
    state.ranks.all_or_none([&] {
      state.await_saving();
      state.require_an_optimizer("load a checkpoint");
      require_a_path(path, "load a checkpoint");
      state.require_no_handles("load a checkpoint");
    });
    good = which == which_checkpoint::latest ? verify_latest(state, path, options)
                                             : verify_named(state, path, options);
    for (std::size_t group = 0; good && group < rules.size(); ++group) {
      rules[group].check_lr(good->groups[group].lr().value_or(rules[group].lr()));
    }
    return good.has_value();
  };
  const std::uint64_t arguments =
      checksum(static_cast<std::uint64_t>(which), options.allow_changes ? 1U : 0U);
  state.ranks.recovering_call({operation::load, 0, checksum(path, arguments)}, prepare, [&] {
    verified_checkpoint& loaded = good.value();  // NOLINT(bugprone-unchecked-optional-access)
    execute_read_plan(state, std::move(loaded.plan), [&] {
      for (const tensor_id tensor : state.model().tensors()) {
        if (!state.model().tensor(tensor).frozen) {
          start_afresh(state, tensor, loaded.tensors[index_of(tensor)]);
        }
      }
    });
    state.resume(loaded.progress);
    state.topology().sum_group = loaded.sum_group;
    state.history().run = loaded.run;
    state.history().inherited_lr.clear();
    for (std::size_t group = 0; group < rules.size(); ++group) {
      const stored_group& saved = loaded.groups[group];
      rules[group].set_lr(saved.lr().value_or(rules[group].lr()));
      state.history().inherited_lr.emplace_back(
          rules[group].lr(), saved.initial_lr.value_or(rules.built_rates()[group]));
    }
    for (const tensor_id tensor : state.model().tensors()) {
      state.turns.set_missed_steps(tensor, loaded.tensors[index_of(tensor)].missed_steps);
    }
  });
  if (!good) {
    return std::nullopt;
  }
  for (const std::string& warning : good->report.warnings) {
    state.tell_user(warning);
  }
  state.optimizer.files.after_loading(good->missing);
  return std::move(good->report);
}

SHARDSTEP_DETAIL_BODY loaded_checkpoint load_into(engine& optimizer,
                                                  const std::filesystem::path& path,
                                                  const load_options& options) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a named checkpoint loads or throws
  return *load_verified(optimizer, normal_path(path), which_checkpoint::named, options);
}

SHARDSTEP_DETAIL_BODY std::optional<loaded_checkpoint> load_latest_into(
    engine& optimizer, const std::filesystem::path& folder, const load_options& options) {
  return load_verified(optimizer, normal_path(folder), which_checkpoint::latest, options);
}

}  // namespace detail

SHARDSTEP_DETAIL_BODY std::vector<std::filesystem::path> list_checkpoints(
    const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  for (const auto& listed : detail::checkpoints_in(detail::normal_path(folder))) {
    if (!listed.is_draft && detail::is_checkpoint(listed.path)) {
      paths.emplace_back(listed.path);
    }
  }
  return paths;
}

}  // namespace shardstep
