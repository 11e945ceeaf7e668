#pragma once

// Resuming: a checkpoint is found and verified in full, and only then read into the optimizer.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/io/checkpoints.hpp>
#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/checkpoint_reader.hpp>
#include <shardstep/io/detail/run_settings.hpp>

namespace shardstep {
namespace detail {

struct verified_checkpoint {
  loaded_checkpoint report;
  training_progress progress;
  std::vector<stored_group> groups;
  /// By `index_of` a tensor.
  std::vector<std::int64_t> missed_steps;
  run_identity run;
  std::size_t sum_group;
  read_plan plan;
};

inline tensor_match<stored_tensor> match_training(const checkpoint_access& state,
                                                  const std::string& path, const manifest& saved) {
  const layout& model = state.model();
  tensor_match match(model, saved.tensors, {});
  std::vector<stored_group> here;
  here.reserve(state.optimizer.rules().size());
  for (std::size_t group = 0; group < state.optimizer.rules().size(); ++group) {
    here.push_back({state.optimizer.rules()[group].summary()});
  }
  if (describe_rules(saved.groups) != describe_rules(here)) {
    match.differences.insert(match.differences.begin(),
                             concat("the rule is ", excerpt(describe_rules(saved.groups), 400),
                                    " there and ", describe_rules(here), " here"));
  }
  for (const tensor_id tensor : model.tensors()) {
    const auto* stored = match.found[index_of(tensor)];
    if (stored != nullptr && stored->second.frozen != model.tensor(tensor).frozen) {
      match.differences.push_back(concat("tensor ", in_quotes(stored->first), " is frozen only ",
                                         stored->second.frozen ? "there" : "here"));
    } else if (const std::size_t group = model.tensor(tensor).group;
               stored != nullptr && !stored->second.frozen && stored->second.group != group) {
      match.differences.push_back(concat("tensor ", in_quotes(stored->first), " is in group ",
                                         stored->second.group, " there and ", group, " here"));
    }
  }
  match.insist_on_all();
  match.require_no_differences(
      path, "Build the optimizer as it was saved, or take the weights alone with load_weights.");
  return match;
}

/// Collective. It changes nothing.
inline verified_checkpoint verify_checkpoint(const checkpoint_access& state,
                                             const std::string& path) {
  manifest saved = read_manifest(state, path);
  // Every rank has the same manifest and layout, and so the same differences.
  const tensor_match match = match_training(state, path, saved);
  std::vector<std::size_t> arrays = saved.arrays();
  if (state.ema == nullptr) {
    std::erase(arrays, ema_array);
  }
  // Not in the braces below: GCC 12 destroys an inner aggregate twice if a later member throws.
  read_plan plan = verified_plan(state, path, saved, match, arrays);
  settings_comparison settings(state, path, saved);
  loaded_checkpoint report{path, saved.progress.steps, std::move(saved.metadata),
                           std::move(settings.warnings)};
  // A run in bf16 that goes on in bf16 saved no weight out of range, short of diverging to 10^38.
  const format working = state.optimizer.formats().working;
  if (working == format::fp16 ||
      !saved.settings[precision_setting].starts_with(format_name(working))) {
    try_read_plan(state, plan);
  }
  const run_identity run = run_that_follows(saved);
  std::vector<std::int64_t> missed_steps;
  missed_steps.reserve(match.found.size());
  for (const auto* stored : match.found) {
    missed_steps.push_back(stored->second.missed_steps);
  }
  return {std::move(report),  saved.progress, std::move(saved.groups), std::move(missed_steps), run,
          settings.sum_group, std::move(plan)};
}

/// Collective. It tries an older checkpoint only when a later one is damaged; any other error is
/// thrown. It returns nothing if `folder` has no checkpoint, not even a damaged one.
inline std::optional<verified_checkpoint> verify_latest(const checkpoint_access& state,
                                                        const std::string& folder) {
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
      verified_checkpoint good = verify_checkpoint(state, std::string{path});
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
  return std::nullopt;
}

/// Collective. Loads whatever `verify` gives, if that is anything.
inline std::optional<loaded_checkpoint> load_verified(
    const checkpoint_access& state, const std::string& path, std::uint64_t variant,
    function_ref<std::optional<verified_checkpoint>()> verify) {
  const rule_set& rules = state.optimizer.rules();
  std::optional<verified_checkpoint> good;
  const auto prepare = [&] {
    state.ranks.all_or_none([&] {
      require_a_path(path, "load a checkpoint");
      state.require_no_handles("load a checkpoint");
    });
    good = verify();
    for (std::size_t group = 0; good && group < rules.size(); ++group) {
      rules[group].check_lr(good->groups[group].lr().value_or(rules[group].lr()));
    }
    return good.has_value();
  };
  state.ranks.recovering_call({operation::load, 0, checksum(path, variant)}, prepare, [&] {
    verified_checkpoint& loaded = good.value();  // NOLINT(bugprone-unchecked-optional-access)
    execute_read_plan(state, std::move(loaded.plan));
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
      state.turns.set_missed_steps(tensor, loaded.missed_steps[index_of(tensor)]);
    }
  });
  if (!good) {
    return std::nullopt;
  }
  for (const std::string& warning : good->report.warnings) {
    state.tell_user(warning);
  }
  return std::move(good->report);
}

SHARDSTEP_DETAIL_BODY loaded_checkpoint load_into(engine& optimizer,
                                                  const std::filesystem::path& path) {
  const checkpoint_access state(optimizer);
  const std::string normal = normal_path(path);
  const auto verify = [&] {
    state.on_first_rank([&] {
      if (type_of(normal) == std::filesystem::file_type::directory && !is_checkpoint(normal) &&
          !checkpoints_in(normal).empty()) {
        fail("'", normal, "' is a folder of checkpoints; name one, or use load_latest_checkpoint");
      }
      if (type_of(normal) == std::filesystem::file_type::regular) {
        fail_damaged(normal, "a checkpoint is a folder, and load_weights reads a file of weights");
      }
    });
    return verify_checkpoint(state, normal);
  };
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `verify` gives a checkpoint or throws
  return *load_verified(state, normal, 0, verify);
}

SHARDSTEP_DETAIL_BODY std::optional<loaded_checkpoint> load_latest_into(
    engine& optimizer, const std::filesystem::path& folder) {
  const checkpoint_access state(optimizer);
  const std::string normal = normal_path(folder);
  return load_verified(state, normal, 1, [&] { return verify_latest(state, normal); });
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
