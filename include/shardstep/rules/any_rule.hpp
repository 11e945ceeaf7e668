#pragma once

// The built-in rules as variants, for flags and configs.

#include <variant>

#include <shardstep/rules/adagrad.hpp>
#include <shardstep/rules/adam.hpp>
#include <shardstep/rules/lamb.hpp>
#include <shardstep/rules/lion.hpp>
#include <shardstep/rules/muon.hpp>
#include <shardstep/rules/sgd.hpp>

namespace shardstep {

/// One of four rules, chosen at run time. It never gains another, so a visitor may name each.
using any_rule = std::variant<adamw, adam, lion, adagrad>;

/// Any built-in rule. Later releases may add to it, so give a visitor a generic overload. An
/// optimizer that is built from it needs <shardstep/muon.hpp>.
using builtin_rule = std::variant<adamw, adam, lion, adagrad, sgd, momentum_sgd, lamb, muon>;

}  // namespace shardstep
