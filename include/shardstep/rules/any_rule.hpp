#pragma once

// The built-in rules as one variant, for flags and configs.

#include <variant>

#include <shardstep/rules/adagrad.hpp>
#include <shardstep/rules/adam.hpp>
#include <shardstep/rules/lion.hpp>

namespace shardstep {

/// A built-in rule, chosen at run time.
using any_rule = std::variant<adamw, adam, lion, adagrad>;

}  // namespace shardstep
