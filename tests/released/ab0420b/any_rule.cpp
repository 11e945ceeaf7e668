// A visitor with one overload for each rule stops compiling if `any_rule` gains an alternative.

#include <array>
#include <string_view>
#include <variant>

#include <shardstep/shardstep.hpp>

namespace ss = shardstep;

struct name_of_rule {
  std::string_view operator()(const ss::adamw& /*rule*/) const { return "adamw"; }
  std::string_view operator()(const ss::adam& /*rule*/) const { return "adam"; }
  std::string_view operator()(const ss::lion& /*rule*/) const { return "lion"; }
  std::string_view operator()(const ss::adagrad& /*rule*/) const { return "adagrad"; }
};

int main() {
  const std::array<ss::any_rule, 4> rules{ss::any_rule{}, ss::adam{}, ss::lion{}, ss::adagrad{}};
  const std::array<std::string_view, 4> names{"adamw", "adam", "lion", "adagrad"};
  for (const ss::any_rule& rule : rules) {
    if (std::visit(name_of_rule{}, rule) != names.at(rule.index())) {
      return 1;
    }
  }
  return 0;
}
