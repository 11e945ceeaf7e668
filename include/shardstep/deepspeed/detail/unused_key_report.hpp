#pragma once

// Gives every key that no reader has used a note or an error, so that none is ignored in silence.

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/deepspeed/detail/other_keys.hpp>
#include <shardstep/deepspeed/detail/spelling.hpp>

namespace shardstep::detail::configs {

// NOLINTBEGIN(misc-no-recursion): bounded by deepest_nesting

/// Whether `feature` has, at any depth, a key "enabled" whose value is `on`.
inline bool has_switch(const entry& feature, bool on) {
  return std::ranges::any_of(feature.children(), [&](const node& child) {
    const entry inner = feature.inner(child);
    return child.key == "enabled" ? inner.flag(false) == on : has_switch(inner, on);
  });
}

/// Whether the config turns a feature on. Depending on the feature, DeepSpeed goes by a flag, by a
/// degree of parallelism above 1, by a key "enabled", or by the section being there at all.
inline bool is_turned_on(const entry& feature) {
  if (!feature.is_object()) {
    const double off = feature.path().find("parallel") == std::string::npos ? 0.0 : 1.0;
    return feature.is("true") || (!feature.is("false") && feature.number(0.0) > off);
  }
  if (const entry enabled = feature["enabled"]; enabled.is_present()) {
    return enabled.flag(false);
  }
  if (feature.path() == "torch_autocast" || feature.path() == "zero_optimization.zenflow") {
    // torch_autocast is off without "enabled". zenflow has no such key, and is on if it is there.
    return feature.path() != "torch_autocast";
  }
  if (feature.path() == "tensor_parallel") {
    return is_turned_on(feature["autotp_size"]) || is_turned_on(feature["tp_size"]) ||
           is_turned_on(feature["tp"]["tp_size"]);
  }
  return has_switch(feature, true) || (!has_switch(feature, false) && !feature.children().empty());
}

class unused_key_report {
 public:
  /// With `memory_only`, nothing is refused, and keys that cannot affect memory get no note.
  unused_key_report(document& whole, bool memory_only) : whole_(&whole), memory_only_(memory_only) {
    for_each_other_key([&](const std::string& path, const key_group& group) {
      groups_.emplace(path, &group);
      whole.known.insert(path);
    });
  }

  /// Notes or refuses each unused key in `section`, at any depth.
  void report(const entry& section) const {
    for (const node& child : section.children()) {
      const entry member = section.inner(child);
      if (whole_->settled.contains(&child)) {
        continue;
      }
      // A single key named "a.b" must not be taken for the key "b" in the section "a".
      const auto group = groups_.find(child.key.find('.') == npos ? member.path() : "");
      if (whole_->visited.contains(&child)) {
        report(member.members());
      } else if (group != groups_.end()) {
        judge(member, *group->second);
      } else {
        member.note(concat("no effect: unknown key", hint(section.path(), child.key)));
      }
    }
  }

 private:
  static constexpr std::size_t npos = std::string_view::npos;

  void judge(const entry& member, const key_group& group) const {
    if (group.weight != verdict::changes_training) {
      if (!memory_only_ || group.weight == verdict::changes_memory) {
        member.no_effect(group.reason);
      }
      return;
    }
    const auto require_off = [&] {
      if (is_turned_on(member)) {
        member.refuse(concat("this is not supported: ", group.reason, "; remove it"));
      }
    };
    if (memory_only_) {
      member.tolerate(require_off, "planning without it");
    } else {
      require_off();
      member.no_effect("it is turned off");
    }
  }

  /// How far `typed`, in `section`, is from the key at `path`; npos if too far to suggest it.
  static std::size_t distance_to(std::string_view path, std::string_view section,
                                 std::string_view typed) {
    constexpr std::size_t words_left_out = 2;
    constexpr std::size_t misplaced = 3;
    const std::size_t dot = path.rfind('.');
    const std::string_view name = path.substr(dot + 1);
    if (section != (dot == npos ? "" : path.substr(0, dot))) {
      return typed == name ? misplaced : npos;
    }
    const auto words = split(typed, '_');
    const auto all_words = split(name, '_');
    const bool is_shortened =
        words.size() > 1 && std::ranges::all_of(words, [&](std::string_view word) {
          return std::ranges::find(all_words, word) != all_words.end();
        });
    const std::size_t edits = looks_like(typed, name) ? edit_distance(typed, name) : npos;
    return std::min(edits < typed.size() ? edits : npos, is_shortened ? words_left_out : npos);
  }

  /// Translates the names that other trainers use, which are too different to pass for
  /// misspellings.
  static std::string in_deepspeeds_words(const std::string& name) {
    if (name == "learning_rate") {
      return "lr";
    }
    return name == "epsilon" || name == "adam_epsilon" ? "eps" : name;
  }

  /// Suggests the known key that is nearest to an unknown one, or returns nothing.
  [[nodiscard]] std::string hint(const std::string& section, std::string_view key) const {
    const std::string typed = in_deepspeeds_words(lower_case(excerpt(key)));
    std::string_view best;
    std::size_t least = npos;
    for (const std::string_view path : whole_->known) {
      if (const std::size_t distance = distance_to(path, section, typed); distance < least) {
        least = distance;
        best = path;
      }
    }
    if (best.empty()) {
      return "";
    }
    const std::string_view name = best.substr(best.rfind('.') + 1);
    if (best == path_to(section, name)) {
      return concat("; did you mean ", name, "?");
    }
    return concat("; did you mean ", best, best == name ? ", at the top level?" : "?");
  }

  const document* whole_;
  bool memory_only_;
  std::map<std::string, const key_group*> groups_;
};

// NOLINTEND(misc-no-recursion)

}  // namespace shardstep::detail::configs
