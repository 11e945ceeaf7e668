#pragma once

// How an optimizer differs from the one that saved a checkpoint, and what still applies to it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/io/detail/tensor_match.hpp>

namespace shardstep::detail {

/// What a load gives a tensor. Its states and its average start afresh after so many elements.
struct inheritance {
  std::size_t with_states = 0;
  std::size_t with_average = 0;
  std::int64_t missed_steps = 0;
};

/// Every rank has the same manifest and layout, and so comes to the same result.
class model_changes {
 public:
  /// Throws `usage_error` for any change, unless they are `allowed`. `saved` must outlive this.
  model_changes(const checkpoint_access& state, const std::string& path, const manifest& saved,
                bool allowed)
      : match(state.model(), saved.tensors, {}, [&](const tensor_spec&) { return allowed; }) {
    const rule_set& rules = state.optimizer.rules();
    for (std::size_t group = 0; group < rules.size(); ++group) {
      groups.push_back({rules[group].summary(),
                        std::string{format_name(state.states.format_of_group(group))},
                        rules.built_rates()[group]});
    }
    if (allowed && match.missing.size() == match.found.size()) {
      match.insist_on(match.missing);
      match.require_no_differences(path,
                                   "They have no tensor in common; check the path and the names.");
    }
    if (!allowed) {
      list_all_differences(state.model(), saved);
    }
    match.require_no_differences(
        path, allowed ? "A tensor may only gain rows; give one of another shape another name."
                      : "Build the optimizer as it was saved, set allow_changes to keep what still "
                        "applies, or take the weights alone with load_weights.");
    for (const tensor_id tensor : state.model().tensors()) {
      const auto* stored = match.found[index_of(tensor)];
      tensors.push_back(inherit(state.model().tensor(tensor),
                                stored != nullptr ? &stored->second : nullptr, saved));
    }
    inherit_groups(saved);
    for (const std::string& name : match.unused) {
      changed_["are not in this model, and were left out"].push_back(name);
    }
    for (const auto& [change, names] : changed_) {
      warnings.push_back(concat("shardstep: since '", path, "' was saved, these tensors ", change,
                                ": ", list_of_names(names)));
    }
  }

  tensor_match<stored_tensor> match;
  /// By `index_of` a tensor.
  std::vector<inheritance> tensors;
  /// For each of the optimizer's groups, the saved one that it goes on from, or else itself.
  std::vector<stored_group> groups;
  std::vector<std::string> warnings;

 private:
  void list_all_differences(const layout& model, const manifest& saved) {
    if (describe_rules(saved.groups) != describe_rules(groups)) {
      match.differences.push_back(concat("the rule is ", excerpt(describe_rules(saved.groups), 400),
                                         " there and ", describe_rules(groups), " here"));
      std::ranges::rotate(match.differences, match.differences.end() - 1);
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
    match.insist_on(match.missing);
  }

  [[nodiscard]] inheritance inherit(const tensor_spec& spec, const stored_tensor* then,
                                    const manifest& saved) {
    const auto note = [&](std::string_view change) { changed_[change].push_back(spec.name); };
    const inheritance nothing{.missed_steps = spec.frozen ? 0 : saved.progress.steps};
    if (then == nullptr) {
      note("are new, keep their values and start with no state");
      return nothing;
    }
    if (then->shape != spec.shape) {
      note("have gained rows, which keep their values and start with no state");
    }
    if (then->frozen != spec.frozen) {
      note(spec.frozen ? "are now frozen, and lose their state"
                       : "are now trained, and start with no state");
      return nothing;
    }
    if (then->keep_fp32 != spec.keep_fp32) {
      note(spec.keep_fp32 ? "have gained keep_fp32, but get the saved values, which may be rounded"
                          : "have lost keep_fp32, and get the working type");
    }
    if (spec.frozen) {
      return nothing;
    }
    if (describe_rules({saved.groups[then->group]}) != describe_rules({groups[spec.group]})) {
      note("have another rule, and start with no state");
      return {.with_average = then->shape.size(), .missed_steps = nothing.missed_steps};
    }
    if (then->group == spec.group) {
      sources_[spec.group] = spec.group;
    } else {
      sources_.emplace(spec.group, then->group);
      note("are in another group, whose settings they take, and keep their state");
    }
    return {then->shape.size(), then->shape.size(), then->missed_steps};
  }

  void inherit_groups(const manifest& saved) {
    const bool has_same_rules = describe_rules(saved.groups) == describe_rules(groups);
    for (std::size_t group = 0; group < groups.size(); ++group) {
      if (sources_.contains(group) || has_same_rules) {
        groups[group] = saved.groups[sources_.emplace(group, group).first->second];
      }
    }
  }

  /// The names of the tensors that have changed in each way.
  std::map<std::string_view, std::vector<std::string>> changed_;
  /// A group goes on from its own number if it still has one of its tensors, and otherwise from the
  /// group in which its first tensor with states was saved.
  std::map<std::size_t, std::size_t> sources_;
};

}  // namespace shardstep::detail
