#pragma once

// All that the engine knows of a rule.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/rules/detail/own_fields.hpp>
#include <shardstep/steps/step_context.hpp>

namespace shardstep::detail {

struct hyperparameter {
  std::string name;
  double value;
};

/// A rule without its type, for ranks to compare and for checkpoints to record.
struct rule_summary {
  std::string name;
  std::size_t state_count = 0;
  /// Those of the standard hyperparameters that the rule has.
  std::vector<hyperparameter> hyperparameters{};
  /// Whatever else a rule of the caller's own holds.
  std::vector<setting> own_fields{};
};

/// The numbers of the arrays that an update reads or writes.
struct step_array {
  static constexpr std::size_t working = 0;
  static constexpr std::size_t gradient = 1;
  /// Master weights or remainders.
  static constexpr std::size_t master = 2;
  /// The CPU's copy of working weights that it updates for a GPU.
  static constexpr std::size_t host_copy = 3;
  static constexpr std::size_t first_state = 4;
};

/// One piece that this rank updates.
struct piece_memory {
  tensor_factors factors;
  rounding_origin origin;
  /// Where it lies among the rank's slices, and so in any file.
  index_range position;
  /// Where it starts in each `step_array`; null in one that is absent or in a file.
  std::vector<std::byte*> starts;
};

using piece_list = std::vector<piece_memory>;

/// How some pieces are to be updated.
struct step_site {
  /// Whether their gradients are fp32 sums of micro-batches.
  bool accumulated;
  int ranks_in_process;
  /// Device memory for the step's own table of pieces.
  std::pmr::memory_resource* memory;
  /// If this is set, so many CPU threads update the pieces in place of a GPU.
  std::optional<int> host_threads{};
};

/// A step over fixed pieces, with whatever hyperparameters its rule has by then.
class bound_step {
 public:
  virtual ~bound_step() = default;

  virtual void run(const step_context& context) const = 0;
};

class rule_ops {
 public:
  virtual ~rule_ops() = default;

  [[nodiscard]] virtual rule_summary summary() const = 0;
  /// Of the rule's fields, for ranks to compare at each step.
  [[nodiscard]] virtual std::uint64_t checksum() const = 0;
  [[nodiscard]] virtual double lr() const = 0;
  virtual void set_lr(double lr) = 0;
  /// The step borrows this rule. Throws if the device's ISA cannot run.
  [[nodiscard]] virtual std::unique_ptr<bound_step> bind(const piece_list& pieces,
                                                         const step_site& site) const = 0;
};

}  // namespace shardstep::detail
