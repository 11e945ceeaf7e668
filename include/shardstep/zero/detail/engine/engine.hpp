#pragma once

// The one class behind every optimizer and container. It is no template, so it can be compiled
// once. The public classes document its members, and add the types that it has erased.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/core/function_ref.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/system/home_process.hpp>
#include <shardstep/training/step_control.hpp>
#include <shardstep/zero/detail/engine/setup.hpp>
#include <shardstep/zero/detail/update/rule_set.hpp>
#include <shardstep/zero/reports.hpp>
#include <shardstep/zero/unit_view.hpp>

namespace shardstep::detail {

class array_table;
class lockstep;
class weight_store;
class gradient_store;
class state_store;
class ema_store;
class updater;
class tensor_turns;
class sharded_muon;
enum class audience : std::uint8_t;

/// `fill(tensor, first, values)` sets the elements of `tensor` from index `first` on.
template <class Fill>
concept weight_filler = std::invocable<Fill&, tensor_id, std::size_t, std::span<float>>;

using fill_ref = function_ref<void(tensor_id, std::size_t, std::span<float>)>;

/// An array from which a container hands out its pieces.
enum class owned_array : std::uint8_t { working, updated, master, gradient, accumulated, state };

/// Tells one training run from another. An optimizer that loads a checkpoint joins that one's run.
struct run_identity {
  /// Drawn at random for the first save; 0 before that, and in checkpoints that predate the field.
  std::uint64_t id = 0;
  /// Whether the run began in such a checkpoint.
  bool began_unnamed = false;
};

/// What checkpoints remember of how a run began.
struct run_history {
  run_identity run;
  /// What this optimizer was built with, which a load may have replaced since.
  std::uint64_t built_seed = 0;
  /// After a load, for each group: the rate that it restored, and the one that the saved run was
  /// built with.
  std::vector<std::pair<double, double>> inherited_lr{};
  /// The checkpoints that a load passed over. They do not count as ones to keep.
  std::vector<std::string> damaged{};
  /// On rank 0, the `stamp_of_folder` of the frozen weights that it last wrote or verified.
  std::string sound_frozen_folder{};
};

/// How an adapter that keeps state of its own takes part in checkpoints and weight files. Both
/// functions are collective. The second gets the names of the tensors that the file lacked.
struct file_hooks {
  std::function<void()> before_saving = [] {};
  std::function<void(std::span<const std::string>)> after_loading = [](auto /*missing*/) {};
  /// A unit of frozen tensors that the adapter changes, and that every checkpoint must so hold.
  std::optional<unit_id> changing_unit{};
};

/// A checkpoint that another thread is writing from the engine's arrays. Nothing here is
/// collective, and nothing throws. The destructor waits for the end.
class background_save {
 public:
  virtual ~background_save() = default;

  /// Returns once it has no more use for the arrays that a step changes.
  virtual void await_trained_arrays() = 0;
  virtual void await_end() = 0;
};

/// It never moves, so its parts refer to each other, and queued work refers to them.
class engine {
 public:
  /// An optimizer. Collective.
  [[nodiscard]] static std::unique_ptr<engine> create(rule_set&& rules, layout&& model,
                                                      zero_stage stage, const engine_setup& setup);
  /// A model with no rules, in which every tensor is frozen. Collective.
  [[nodiscard]] static std::unique_ptr<engine> create_frozen(const layout& model, format working,
                                                             zero_stage stage,
                                                             communicator_ref ranks,
                                                             zero_options options,
                                                             device_ops device);
  /// A container, which may use only the members that concern its one store. Collective.
  engine(stores held, const partition& split, const engine_setup& setup);

  engine(const engine&) = delete;
  engine& operator=(const engine&) = delete;
  ~engine();

  void initialize(fill_ref fill);
  [[nodiscard]] lease_ptr gather(unit_id unit);
  void read(tensor_id tensor, std::size_t first, std::span<float> values);
  void write(tensor_id tensor, std::size_t first, std::span<const float> values);
  void read_state(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values);
  void write_state(std::size_t state, tensor_id tensor, std::size_t first,
                   std::span<const float> values);
  void set_step_count(std::int64_t steps);
  void set_step_count(tensor_id tensor, std::int64_t steps);

  [[nodiscard]] lease_ptr open_gradients(unit_id unit, gradient_start start);
  void reduce(const lease& gradients);
  step_report step(step_options options);
  void discard_gradients();
  void swap_ema(bool in);

  // For the caller's buffers.
  void adopt_weights();
  /// Collective. The same, unless the weights have been stepped or set since construction.
  void adopt_provisional_weights();
  void reduce(unit_id unit);
  void mark_unused(tensor_id tensor);

  // For adapters.
  /// Collective. Sets a whole tensor to rank 0's `values`, which overwrite the other ranks'. While
  /// the EMA is swapped in, the tensor must be frozen.
  void write_from_first_rank(tensor_id tensor, std::span<float> values);
  /// Whether every gather of a unit gives the same addresses, which stay good after its release.
  [[nodiscard]] bool keeps_weights_in_place() const {
    return !split_.stage().shards_weights() && !poisons_;
  }
  [[nodiscard]] int gpu() const { return gpu_; }
  file_hooks files;

  // The parts of a step, for containers.
  void require_updatable() const;
  void require_finishable() const;
  void require_none_open() const;
  gradient_summary finish_gradients();
  void clear_gradients();
  void publish();
  [[nodiscard]] std::span<std::byte> owned(owned_array array, piece mine,
                                           std::size_t state = 0) const;

  [[nodiscard]] const rule_set& rules() const { return rules_; }
  [[nodiscard]] std::int64_t step_count(tensor_id tensor) const;
  [[nodiscard]] const step_control& control() const { return control_; }
  [[nodiscard]] const partition& split() const { return split_; }
  [[nodiscard]] const storage_formats& formats() const { return formats_; }
  [[nodiscard]] memory_plan memory() const { return memory_; }
  [[nodiscard]] const traffic_counters& traffic() const;
  [[nodiscard]] std::string file_io() const;
  [[nodiscard]] std::string exchange_in_use() const;

 private:
  friend class checkpoint_access;

  engine(rule_set&& rules, layout&& model, zero_stage stage, const engine_setup& setup);

  /// Every member that reads or changes an array starts with this. It refuses a forked child, and
  /// makes the engine's GPU the current one.
  [[nodiscard]] gpu_scope enter() const;
  /// The same for a member that changes arrays, which must wait for a save that is reading them.
  enum class changes : std::uint8_t { trained_arrays, any_array };
  [[nodiscard]] gpu_scope enter(changes what) const;
  [[nodiscard]] piece checked_state(std::size_t state, tensor_id tensor, std::size_t first,
                                    std::size_t count) const;
  [[nodiscard]] gradient_summary take_norm();
  [[nodiscard]] std::vector<tensor_norms> norms_of_tensors(double unscale) const;
  void update(const step_decision& decision);
  void forget_gradients();
  void require_lent(const char* action) const;
  void reduce_lent_gradients();
  [[nodiscard]] lease_ptr poisoned_on_release(lease_ptr held);
  /// Throws `usage_error`, which names the `action`, while the EMA is swapped in.
  void require_own_weights(const char* action) const;
  /// Collective. What `read` gives, for a call that is already open.
  void read_weights(piece source, std::span<float> values, audience readers) const;
  void require_same_in_replicas(std::uint64_t filled);
  void build(stores held, const engine_setup& setup);
  void allocate(const array_table& table, stores held, const engine_setup& setup);
  [[nodiscard]] step_report report_of(const step_decision& decision,
                                      const gradient_summary& gradients);

  home_process home_;
  /// Whether it is only host memory, of which a forked child has a copy of its own.
  bool is_self_contained_ = false;
  bool poisons_ = false;
  device_hooks hooks_;
  int gpu_ = 0;
  rule_set rules_;
  storage_formats formats_;
  step_control control_;
  std::int64_t skips_in_a_row_ = 0;
  std::uint64_t rounding_seed_ = 0;
  run_history history_;
  partition split_;
  memory_plan memory_;
  /// Why the ranks do not share memory; empty if they do.
  std::string reason_to_copy_;
  std::unique_ptr<topology> topology_;
  std::unique_ptr<lockstep> lockstep_;
  /// The memory that all ranks map, if they do.
  std::shared_ptr<std::byte> shared_;
  std::unique_ptr<weight_store> weights_;
  std::unique_ptr<gradient_store> gradients_;
  std::unique_ptr<state_store> states_;
  /// Null without `ema_decay`.
  std::unique_ptr<ema_store> ema_;
  std::unique_ptr<updater> updater_;
  std::unique_ptr<tensor_turns> turns_;
  /// Null unless some group's rule is Muon.
  std::unique_ptr<sharded_muon> muon_;
  /// Null without `snapshot_buffer`.
  std::unique_ptr<allocation<std::byte>> snapshot_;
  /// Null except from a save in the background until the ranks have finished it together.
  std::unique_ptr<background_save> saving_;
};

}  // namespace shardstep::detail

#if !defined(SHARDSTEP_DETAIL_COMPILED_ZERO)
#include <shardstep/zero/detail/engine/engine.ipp>
#endif
