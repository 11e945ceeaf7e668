#pragma once

// All that the engine knows of a rule.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/matrix_form.hpp>
#include <shardstep/rules/detail/own_fields.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/steps/trust_ratio.hpp>
#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/layout.hpp>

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
  /// Whatever else it holds.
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
  static constexpr std::size_t ema = 4;
  /// The `state_rows` follow.
  static constexpr std::size_t first_state = 5;
};

/// One piece that this rank updates.
struct piece_memory {
  tensor_id tensor;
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
  /// Whether the working weights pass through buffers, and so must all be written in each step.
  bool is_staged = false;
  /// The `step_array` that has the first of the rule's states.
  std::size_t first_state = step_array::first_state;
};

/// How this step treats one tensor.
struct tensor_turn {
  /// The steps before this one that left it alone, and whether this one does.
  std::int64_t missed_steps = 0;
  bool is_idle = false;
  /// Multiplies its rate.
  double trust_ratio = 1.0;
};

struct step_inputs {
  step_context context;
  /// By `index_of` a tensor. Empty for as long as every tensor has been treated alike.
  std::span<const tensor_turn> turns;
  /// How far an average moves towards the weights, if there is one.
  float ema_rate = 0.0F;
};

/// A step over fixed pieces, with whatever hyperparameters its rule has by then.
class bound_step {
 public:
  virtual ~bound_step() = default;

  /// For a rule with a trust ratio, adds each piece's norms to its tensor's. It changes nothing.
  virtual void measure(const step_inputs& inputs, std::span<trust_norms> norms) = 0;
  virtual void run(const step_inputs& inputs) = 0;
};

/// What Muon does before its element-wise step, all of it in the device's memory.
class matrix_ops {
 public:
  virtual ~matrix_ops() = default;

  /// Advances some momentum, and writes the direction that is to be orthogonalised.
  virtual void write_direction(const step_context& context, const std::byte* gradient,
                               std::byte* momentum, std::span<float> direction) = 0;
  virtual void orthogonalize(float* matrix, const matrix_batch& shape, const matrix_form& form,
                             std::span<std::byte> workspace) = 0;
};

class rule_ops {
 public:
  virtual ~rule_ops() = default;

  [[nodiscard]] virtual rule_summary summary() const = 0;
  /// Of the rule's fields, for ranks to compare at each step.
  [[nodiscard]] virtual std::uint64_t checksum() const = 0;
  [[nodiscard]] virtual double lr() const = 0;
  /// Both throw if the rule cannot have this rate.
  virtual void check_lr(double lr) const = 0;
  virtual void set_lr(double lr) = 0;
  /// The step borrows this rule. Throws if the device's ISA cannot run.
  [[nodiscard]] virtual std::unique_ptr<bound_step> bind(const piece_list& pieces,
                                                         const step_site& site) const = 0;
  /// Null unless the rule is Muon.
  [[nodiscard]] virtual std::unique_ptr<matrix_ops> bind_matrices(const step_site& site) const = 0;
  [[nodiscard]] virtual double trust_ratio(double weight_norm, double direction_norm) const = 0;

  /// It tells rules apart, here as in checkpoints.
  std::string_view name;
  /// The size of its type, which tells a rule from one that derives from it and adds fields.
  std::size_t type_size = 0;
  parameter_bytes bytes;
  bool has_trust_ratio = false;
};

}  // namespace shardstep::detail
