#pragma once

// The first of LAMB's two passes, on the caller's own buffers.

#include <cstddef>
#include <utility>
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

/// Visits a table as tables of consecutive tensors, each just large enough to be worth dividing
/// among threads. The second pass over such a batch then finds much of it in cache.
template <class Table, class Visit>
void for_each_batch(const Table& table, Visit visit) {
  constexpr std::size_t least_elements = std::size_t{1} << 19U;
  Table batch;
  for (std::size_t i = 0; i < table.entries.size(); ++i) {
    batch.add(table.entries[i], table.gradients.blocks.spans()[i].size());
    if (batch.gradients.blocks.padded_size() >= least_elements || i + 1 == table.entries.size()) {
      visit(std::exchange(batch, {}));
    }
  }
}

}  // namespace shardstep::detail
