#pragma once

// Helpers that read a config from a string, and check its notes or its error.

#include <string>
#include <string_view>
#include <variant>

#include <shardstep/deepspeed/read_config.hpp>
#include <shardstep/rules/rule.hpp>

#include "support/catch.hpp"
#include "support/refusal.hpp"

namespace ss = shardstep;
namespace ds = shardstep::deepspeed;

namespace test {

/// Reads `text` as if it were the file "ds.json". Few of the tests' configs mention clipping, so
/// the note about that is left out; notes_test.cpp checks it.
inline ds::config read(std::string_view text, const ds::trainer_values& trainer = {}) {
  namespace configs = ss::detail::configs;
  ds::config config =
      configs::with_one_rule(parse(configs::purpose::one_rule, text, "ds.json", trainer));
  std::erase_if(config.notes, [](const std::string& note) {
    return note.find("gradient_clipping: left out") != std::string::npos;
  });
  return config;
}

inline ds::grouped_config read_grouped(std::string_view text,
                                       const ds::trainer_values& trainer = {}) {
  return parse(ss::detail::configs::purpose::groups, text, "ds.json", trainer);
}

template <class Config>
std::string notes_of(const Config& config) {
  std::string all;
  for (const std::string& note : config.notes) {
    all += note + "\n";
  }
  return all;
}

/// Describes a rule, such as "lion lr=0.001 beta1=0.9 ...".
template <class... Rules>
std::string text_of(const std::variant<Rules...>& rule) {
  std::string text;
  const auto add = [&](std::string_view name, double value) {
    text += ss::detail::concat(" ", name, "=", value);
  };
  std::visit(
      [&](const auto& chosen) {
        text = chosen.name;
        ss::detail::for_each_hyperparameter(chosen, add);
      },
      rule);
  return text;
}

template <ss::update_rule Rule>
std::string text_of(const Rule& rule) {
  return text_of(std::variant<Rule>{rule});
}

inline void check_refused(std::string_view text, const std::string& why,
                          const ds::trainer_values& trainer = {}) {
  CAPTURE(text.substr(0, 200));
  CHECK_THAT(refusal([&] { read(text, trainer); }), contains(why));
}

inline void check_noted(std::string_view text, const std::string& note,
                        const ds::trainer_values& trainer = {}) {
  CAPTURE(text);
  CHECK_THAT(notes_of(read(text, trainer)), contains(note));
}

}  // namespace test
