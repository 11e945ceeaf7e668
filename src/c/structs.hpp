#pragma once

// The structs of the C API as those of the C++ one. Each function checks what C cannot: the size of
// the struct, its pointers and its constants.

#include <cstddef>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include <shardstep/io/checkpoints.hpp>
#include <shardstep/io/weights.hpp>
#include <shardstep/rules/any_rule.hpp>
#include <shardstep/rules/sparse_adam.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/training/step_control.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/reports.hpp>
#include <shardstep/zero/tensor_spec.hpp>

#include "boundary.hpp"

namespace shardstep::detail::c {

/// In the order of `shardstep_rule_kind`.
using any_kind =
    std::variant<adamw, adam, lion, adagrad, sgd, momentum_sgd, lamb, muon, sparse_adam>;

struct job_options {
  zero_options options;
  const shardstep_device* device;
};

/// C has one struct for both.
struct weights_options {
  load_weights_options to_load;
  export_options to_export;
};

precision_id precision_from(shardstep_precision precision);
format format_from(std::string_view name, shardstep_element element);
any_kind row_rule_from(const shardstep_rule* rule);
/// This one refuses sparse Adam.
builtin_rule rule_from(const shardstep_rule* rule);
step_context context_from(const shardstep_context* context);
tensor_spec tensor_from(const shardstep_tensor_spec* tensor);
std::vector<tensor_spec> tensors_from(const shardstep_tensor_spec* tensors, std::size_t count);
/// The rules of an optimizer's groups.
std::vector<builtin_rule> groups_from(const shardstep_rule* rules, std::size_t count);
caller_buffers buffers_from(std::span<const shardstep_buffers> buffers, precision_id precision);

/// For these, null gives the defaults.
job_options options_from(const shardstep_options* options, precision_id precision);
step_options step_options_from(const shardstep_step_options* options);
save_options save_options_from(const shardstep_save_options* options);
weights_options weights_options_from(const shardstep_weights_options* options);

void write_plan(const memory_plan& plan, shardstep_plan* result);

}  // namespace shardstep::detail::c
