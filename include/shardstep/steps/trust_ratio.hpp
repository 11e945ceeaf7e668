#pragma once

// The first of LAMB's two passes, on the caller's own buffers.

#include <cstddef>
#include <vector>

#include <shardstep/core/error.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/steps/device.hpp>
#include <shardstep/steps/step_context.hpp>

namespace shardstep::detail {

/// Of a tensor's weights, and of the direction in which a step is about to move them.
struct trust_norms {
  squared_norm weights;
  squared_norm direction;
};

/// A `tensor_table` of whole tensors, with the rate of each multiplied by its trust ratio.
template <class Device, class Rule, class Table>
Table with_trust_ratios(const Device& device, const Rule& rule, const step_context& context,
                        Table table) {
  if (context.first_index != 0) {
    fail("first_index is ", context.first_index, ", but ", Rule::name,
         " needs the norms of whole tensors; step each tensor in one call");
  }
  std::vector<trust_norms> norms(table.entries.size());
  backend<Device>::measure(device, rule, context, table, norms);
  const default_float_environment mode;
  for (std::size_t i = 0; i < norms.size(); ++i) {
    table.entries[i].factors.lr_factor *=
        rule.trust_ratio(norms[i].weights.norm(), norms[i].direction.norm());
  }
  return table;
}

}  // namespace shardstep::detail
