#pragma once

// The settings that shape an update: what a checkpoint records of them, and the warnings for a
// resume that changes any. Ranks, replicas, stage and offload are not among them, since a
// checkpoint is meant to load with any.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/io/detail/tensor_match.hpp>
#include <shardstep/rules/muon.hpp>
#include <shardstep/storage/rounding.hpp>
#include <shardstep/zero/detail/engine/checkpoint_access.hpp>

namespace shardstep::detail {

inline constexpr const char* precision_setting = "precision";

inline constexpr const char* stream_setting = "random_stream";
inline constexpr const char* group_setting = "group_size";

inline bool rounds_at_random(const engine& optimizer) {
  const storage_formats& formats = optimizer.formats();
  return formats.master == format::remainder8 ||
         (formats.master == format::none && formats.working != format::fp32) ||
         std::ranges::any_of(optimizer.rules().bytes(), [](const parameter_bytes& bytes) {
           return bytes.state_count > 0 && state_format(bytes) != format::fp32;
         });
}

/// The name of a group's setting. That of a lone group needs no number.
inline std::string in_group(const rule_set& rules, std::size_t group, std::string_view name) {
  return rules.size() == 1 ? std::string{name} : concat(name, " of group ", group);
}

inline std::string describe_scaling(const loss_scaling& scaling) {
  // A dynamic scale goes on from the saved one, so its initial value has no say.
  return scaling.dynamic
             ? concat("dynamic (window ", scaling.window, ", hysteresis ", scaling.hysteresis,
                      scaling.consecutive_hysteresis ? ", consecutive_hysteresis" : "",
                      ", minimum ", scaling.minimum, ")")
             : concat("fixed at ", scaling.initial);
}

/// Those that a load leaves as the caller set them, apart from the standard hyperparameters and the
/// tensors' factors.
inline by_name<std::string> settings_of(const checkpoint_access& state) {
  const storage_formats& formats = state.optimizer.formats();
  const step_control& control = state.optimizer.control();
  by_name<std::string> all{
      {"max_grad_norm", concat(control.max_grad_norm)},
      {"max_micro_batches", concat(state.gradients.max_micro_batches)},
      {"skip_unused", state.gradients.sums.tracks_uses() ? "true" : "false"},
      {"reduction", state.topology().is_native ? "native" : "ordered"},
      {"loss_scale", describe_scaling(control.scaler.settings())},
      {precision_setting,
       concat(format_name(formats.working), " (weights kept in ", state.exact_weights_type(),
              ", gradients in ", format_name(formats.gradient), ", states in ",
              format_name(state_format(formats.bytes)), ")")}};
  if (rounds_at_random(state.optimizer)) {
    all[stream_setting] = concat(rounding_stream);
  }
  if (state.ema != nullptr) {
    all["ema_decay"] = concat(state.ema->decay);
  }
  const rule_set& rules = state.optimizer.rules();
  for (std::size_t group = 0; group < rules.size(); ++group) {
    for (const auto& [name, value] : rules[group].summary().own_fields) {
      all.emplace(in_group(rules, group, name), value);
    }
  }
  return all;
}

/// A rate that a load restored, and that nobody has set since, still stems from the saved run's.
inline double initial_lr_of(const checkpoint_access& state, std::size_t group) {
  const auto& inherited = state.history().inherited_lr;
  const rule_set& rules = state.optimizer.rules();
  return !inherited.empty() && inherited[group].first == rules[group].lr()
             ? inherited[group].second
             : rules.built_rates()[group];
}

/// Compares a checkpoint with the optimizer that is to load it, whose groups it must have. What
/// the checkpoint did not record gives no warning.
class settings_comparison {
 public:
  settings_comparison(const checkpoint_access& state, const std::string& path,
                      const manifest& saved)
      : start_(concat("shardstep: '", path, "' ")) {
    const rule_set& rules = state.optimizer.rules();
    compare_hyperparameters(rules, saved);
    const std::size_t before = warnings.size();
    warn_if_rounded("weights", saved.weights_type, state.exact_weights_type());
    for (std::size_t group = 0; group < rules.size(); ++group) {
      if (rules[group].bytes.state_count > 0) {
        warn_if_rounded(in_group(rules, group, "states"), saved.groups[group].states_type,
                        format_name(state.states.format_of_group(group)));
      }
    }
    const bool told_of_precision = warnings.size() > before;
    by_name<std::string> settings = saved.settings;
    settings.emplace("skip_unused", "false");  // Releases that did not record it never skipped.
    for (const auto& [name, now] : settings_of(state)) {
      const auto then = settings.find(name);
      if (then != settings.end() && (name != precision_setting || !told_of_precision)) {
        compare(name, then->second, now);
      }
    }
    // A checkpoint that names no stream had the first, if its types show that it needed one.
    const bool was_rounded = saved.weights_type != element_name<float> ||
                             saved.groups[0].states_type != element_name<float>;
    if (was_rounded && rounds_at_random(state.optimizer) &&
        !saved.settings.contains(stream_setting)) {
      warnings.push_back(
          concat(start_,
                 "was saved by a release that rounded with another random stream; "
                 "training goes on as well, but not with the bits of an unbroken run"));
    }
    choose_group(state.topology(), saved);
    compare_ema(state.ema != nullptr, saved.progress);
    if (saved.groups[0].initial_lr) {
      compare_tensors(state.model(), saved);
      compare_restored(rules, state.history(), saved);
    }
  }

  std::vector<std::string> warnings;
  /// The size of the groups in which the run is to go on adding.
  std::size_t sum_group = 1;

 private:
  /// A checkpoint that names no size added its ranks as one group. One group of other ranks is no
  /// change of setting, and a lone rank added nothing.
  void choose_group(const topology& ranks, const manifest& saved) {
    std::size_t then = saved.parts;
    if (const auto named = saved.settings.find(group_setting); named != saved.settings.end()) {
      std::from_chars(named->second.data(), named->second.data() + named->second.size(), then);
    }
    sum_group = ranks.built_group;
    if (ranks.is_native || saved.parts == 1 || (then == saved.parts && sum_group == ranks.shards)) {
      return;
    }
    if (!ranks.is_group_chosen && then > 0 && ranks.shards % then == 0) {
      sum_group = then;
    }
    compare(group_setting, concat(then), concat(sum_group));
  }
  void compare(std::string_view name, const std::string& then, const std::string& now,
               std::string_view where = {}) {
    if (then != now) {
      warnings.push_back(concat(start_, "was saved with ", name, " = ", excerpt(then, 2000), where,
                                "; going on with ", now));
    }
  }

  void compare_hyperparameters(const rule_set& rules, const manifest& saved) {
    for (std::size_t group = 0; group < rules.size(); ++group) {
      const rule_summary rule = rules[group].summary();
      for (const hyperparameter& then : saved.groups[group].rule.hyperparameters) {
        for (const hyperparameter& now : rule.hyperparameters) {
          if (then.name == now.name && now.name != "lr") {
            compare(in_group(rules, group, now.name), concat(then.value), concat(now.value));
          }
        }
      }
    }
  }

  void compare_ema(bool is_kept, const training_progress& saved) {
    if (is_kept && saved.ema_updates == 0 && saved.steps > 0) {
      warnings.push_back(concat(start_, "has no EMA; starting one from the next step's weights"));
    } else if (!is_kept && saved.ema_updates > 0) {
      warnings.push_back(
          concat(start_, "has an EMA; going on without it, since ema_decay is unset"));
    }
  }

  void warn_if_rounded(std::string_view what, std::string_view then, std::string_view now) {
    if (then != now && now != element_name<float> &&
        (now != stored_fp24.name || then == element_name<float>)) {
      warnings.push_back(
          concat(start_, "has its ", what, " in ", excerpt(then), "; rounding them to ", now));
    }
  }

  /// Tensors that change alike share a warning.
  void compare_tensors(const layout& model, const manifest& saved) {
    std::map<std::tuple<std::string_view, std::string, std::string>, std::vector<std::string_view>>
        changed;
    const auto note = [&](std::string_view name, const auto& then, const auto& now,
                          std::string_view tensor) {
      if (then != now) {
        changed[{name, concat(then), concat(now)}].push_back(tensor);
      }
    };
    for (const tensor_id tensor : model.tensors()) {
      const tensor_spec& spec = model.tensor(tensor);
      if (const auto stored = saved.tensors.find(spec.name);
          !spec.frozen && stored != saved.tensors.end() && !stored->second.frozen) {
        const stored_tensor& then = stored->second;
        note("lr_factor", then.factors.lr_factor, spec.lr_factor, spec.name);
        note("decay_factor", then.factors.decay_factor, spec.decay_factor, spec.name);
        if (saved.groups[spec.group].rule.name == muon::name) {
          note("matrix", then.matrix, describe(spec.matrix), spec.name);
        }
      }
    }
    for (const auto& [change, tensors] : changed) {
      compare(std::get<0>(change), std::get<1>(change), std::get<2>(change),
              " for tensor " + list_of_names(tensors));
    }
  }

  /// Of the rate and the seed, it is the saved value that goes on.
  void compare_restored(const rule_set& rules, const run_history& here, const manifest& saved) {
    for (std::size_t group = 0; group < rules.size(); ++group) {
      const double built = rules.built_rates()[group];
      if (const double initial = saved.groups[group].initial_lr.value_or(built); initial != built) {
        warnings.push_back(concat(
            start_, "is of a run that was built with ", in_group(rules, group, "lr"), " = ",
            initial, ", and this optimizer with ", built, "; going on with the saved rate of ",
            saved.groups[group].lr().value_or(initial), " until set_lr sets another"));
      }
    }
    if (here.built_seed != saved.progress.rounding_seed) {
      warnings.push_back(concat(start_,
                                "was saved with rounding_seed = ", saved.progress.rounding_seed,
                                ", and this optimizer was built with ", here.built_seed,
                                "; going on with the saved one"));
    }
  }

  std::string start_;
};

}  // namespace shardstep::detail
