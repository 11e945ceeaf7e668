#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/checkpoint_reader.hpp>

namespace shardstep {

/// The same on every rank.
struct loaded_checkpoint {
  std::filesystem::path path;
  /// The optimizer's `step_count()`.
  std::int64_t step = 0;
  checkpoint_metadata metadata;
  /// Damaged checkpoints that were passed over, hyperparameters that are not the saved ones, and
  /// arrays that had to be rounded. Rank 0 also prints these to standard error.
  std::vector<std::string> warnings;
};

namespace detail {

struct verified_checkpoint {
  loaded_checkpoint report;
  training_progress progress;
  std::optional<double> lr;
  read_plan plan;
};

inline tensor_match<stored_tensor> match_training(const optimizer_state& state,
                                                  const std::string& path, const manifest& saved) {
  const layout& model = state.members().model();
  tensor_match match(model, saved.tensors, {});
  const rule_summary rule = state.rule();
  if (saved.rule.name != rule.name || saved.rule.state_count != rule.state_count) {
    match.differences.insert(
        match.differences.begin(),
        concat("the rule is ", excerpt(saved.rule.name), " (states: ", saved.rule.state_count,
               ") there and ", rule.name, " (states: ", rule.state_count, ") here"));
  }
  for (const tensor_id tensor : model.tensors()) {
    const auto* stored = match.found[index_of(tensor)];
    if (stored != nullptr && stored->second.frozen != model.tensor(tensor).frozen) {
      match.differences.push_back(concat("tensor ", in_quotes(stored->first), " is frozen only ",
                                         stored->second.frozen ? "there" : "here"));
    }
  }
  match.insist_on_all();
  match.require_no_differences(
      path, "Build the optimizer as it was saved, or take the weights alone with load_weights.");
  return match;
}

/// Collective. It changes nothing.
inline verified_checkpoint verify_checkpoint(const optimizer_state& state,
                                             const std::string& path) {
  const team& members = state.members();
  manifest saved = read_manifest(members, path);
  // Every rank has the same manifest and layout, and so the same differences.
  const tensor_match match = match_training(state, path, saved);
  // Not in the braces below: GCC 12 destroys an inner aggregate twice if a later member throws.
  read_plan plan = verified_plan(members, path, saved, match, saved.arrays());
  loaded_checkpoint report{path, saved.progress.steps, std::move(saved.metadata), {}};
  verified_checkpoint good{std::move(report), saved.progress, {}, std::move(plan)};
  const rule_summary rule = state.rule();
  for (const hyperparameter& then : saved.rule.hyperparameters) {
    for (const hyperparameter& now : rule.hyperparameters) {
      if (then.name == now.name && now.name == "lr") {
        good.lr = then.value;
      } else if (then.name == now.name && then.value != now.value) {
        good.report.warnings.push_back(concat("shardstep: '", path, "' was saved with ", now.name,
                                              " = ", then.value, "; going on with ", now.value));
      }
    }
  }
  const auto warn_if_rounded = [&](const char* what, std::string_view then, std::string_view now) {
    if (then != now && now != element_name<float> &&
        (now != stored_fp24.name || then == element_name<float>)) {
      good.report.warnings.push_back(concat("shardstep: '", path, "' has its ", what, " in ",
                                            excerpt(std::string{then}), "; rounding them to ",
                                            now));
    }
  };
  warn_if_rounded("weights", saved.weights_type, exact_weights_type(state));
  warn_if_rounded("states", saved.states_type, state_storage_name(state.bytes()));
  return good;
}

/// Collective. Empty if `folder` has no checkpoint, not even a damaged one.
inline std::optional<verified_checkpoint> verify_latest(const optimizer_state& state,
                                                        const std::string& folder) {
  const std::string candidates = text_from_first_rank(state.members(), [&] {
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
      return good;
    } catch (const damaged_file_error& fault) {
      faults.emplace_back(fault.what());
    }
  }
  if (!faults.empty()) {
    fail<damaged_file_error>("every checkpoint in '", folder, "' is damaged (", faults.size(),
                             " in all); to start again, move them away. The latest gave:\n",
                             faults.front());
  }
  return std::nullopt;
}

/// Collective. `verify()` gives what to load, if there is anything.
template <class Verify>
std::optional<loaded_checkpoint> load_state(optimizer_state& state, const std::string& path,
                                            std::uint64_t variant, Verify verify) {
  const team& members = state.members();
  state.settle();
  const std::exception_ptr lost =
      members.agree_to_recover({operation::load, 0, checksum_of_text(path, variant)});

  std::optional<verified_checkpoint> good;
  const auto stay_as_before = [&] {
    if (lost) {
      members.refuse_calls(lost);
    }
  };
  try {
    together(members, [&] {
      require_a_path(path, "load a checkpoint");
      state.require_no_handles("load a checkpoint");
    });
    good = verify();
    if (good && good->lr) {
      state.set_lr(*good->lr);
    }
  } catch (...) {
    stay_as_before();
    throw;
  }
  if (!good) {
    stay_as_before();
    return std::nullopt;
  }

  try {
    carry_out(state, std::move(good->plan));
  } catch (const communication_error&) {
    throw;  // The optimizer refuses all calls already.
  } catch (const std::exception& cause) {
    const std::string message = concat(
        cause.what(), ". The optimizer is half loaded, and refuses to go on until a load succeeds");
    members.refuse_calls(std::make_exception_ptr(io_error(message)));
    throw io_error(message);
  }
  state.resume(good->progress);
  for (const std::string& warning : good->report.warnings) {
    if (is_first_rank(members)) {
      print_line(warning);
    }
  }
  return std::move(good->report);
}

inline loaded_checkpoint load_named(optimizer_state& state, const std::string& path) {
  const auto verify = [&] {
    on_first_rank(state.members(), [&] {
      if (type_of(path) == std::filesystem::file_type::directory && !is_checkpoint(path) &&
          !checkpoints_in(path).empty()) {
        fail("'", path, "' is a folder of checkpoints; name one, or use load_latest_checkpoint");
      }
    });
    return verify_checkpoint(state, path);
  };
  return load_state(state, path, 0, verify).value();  // NOLINT(bugprone-unchecked-optional-access)
}

inline std::optional<loaded_checkpoint> load_latest(optimizer_state& state,
                                                    const std::string& folder) {
  return load_state(state, folder, 1, [&] { return verify_latest(state, folder); });
}

}  // namespace detail

/// Collective. Restores weights, states, step count, rate, loss scale and rounding seed, whatever
/// the ranks, stage, offload, device and precision that saved them, and drops any gradients. It
/// stands in for `initialize`. Every byte is verified before anything changes.
template <zero_optimizer Optimizer>
loaded_checkpoint load_checkpoint(Optimizer& optimizer, const std::filesystem::path& path) {
  return detail::load_named(*detail::state_of(optimizer), detail::normal_path(path));
}

/// Collective. Loads the latest checkpoint in `folder` that is not damaged, or `folder` itself if
/// that is one. Returns nothing if there is none, and throws if there are only damaged ones.
template <zero_optimizer Optimizer>
[[nodiscard]] std::optional<loaded_checkpoint> load_latest_checkpoint(
    Optimizer& optimizer, const std::filesystem::path& folder) {
  return detail::load_latest(*detail::state_of(optimizer), detail::normal_path(folder));
}

}  // namespace shardstep
