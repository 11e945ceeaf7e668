#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/zero/optimizer_core.hpp>
#include <shardstep/zero/rule_summary.hpp>
#include <shardstep/zero/shard_updater.hpp>
#include <shardstep/zero/stage.hpp>

namespace shardstep {

/// One rank of a ZeRO optimizer: a `parameter_shard`, a `gradient_shard` and a `state_shard`, with
/// clipping and loss scaling. The loop is the same at every stage:
///
///   for each unit, forwards:   gather
///   for each unit, backwards:  gather, gradients, reduce
///   step
///
/// It borrows the communicator, and belongs to one thread at a time. Its other members are those
/// of `detail::optimizer_core`.
template <update_rule Rule, precision_policy Precision, detail::stage_policy Stage,
          compute_device Device = cpu<>>
class sharded_optimizer final : public detail::core_for<Precision, Device> {
  using core = detail::core_for<Precision, Device>;
  using updater = detail::shard_updater<Rule, Device>;
  using stored = detail::precision_for_states<Precision, Rule::state_count>;

  static constexpr parameter_bytes bytes = parameter_bytes::of<Rule, Precision>();

 public:
  /// Collective. Allocates all that the optimizer will use, or throws `resource_error` on every
  /// rank, before any has allocated, if that does not fit.
  sharded_optimizer(shardstep::layout model, const Rule& rule, communicator_ref ranks,
                    const zero_options& options = {}, const Device& device = {})
    requires std::default_initializable<Stage>
      : sharded_optimizer(std::move(model), rule, Stage{}, ranks, options, device) {}

  /// The same, with the stage as a value.
  sharded_optimizer(shardstep::layout model, const Rule& rule, Stage stage, communicator_ref ranks,
                    const zero_options& options = {}, const Device& device = {})
      : sharded_optimizer(core::admit(std::move(model), detail::describe_rule(rule), bytes, stage,
                                      ranks, options),
                          rule, options, device) {
    if (const std::string failure = detail::first_text(ranks, ""); !failure.empty()) {
      throw resource_error(failure);
    }
  }

  /// The hyperparameters of the steps to come. Every rank sets the same ones.
  [[nodiscard]] const Rule& rule() const { return rule_; }
  void set_rule(const Rule& rule) {
    detail::check_rule(rule, largest_factors_);
    detail::check_moment_blocks<Precision>(rule);
    rule_ = rule;
  }

  [[nodiscard]] double lr() const override { return rule_.lr; }
  void set_lr(double lr) override {
    Rule changed = rule_;
    changed.lr = lr;
    set_rule(changed);
  }

  [[nodiscard]] std::string file_io() const override { return updater_.file_io(); }

 private:
  /// A rank that cannot allocate tells the others, who are waiting in the constructor above.
  sharded_optimizer(const detail::team& members, const Rule& rule, const zero_options& options,
                    const Device& device) try
      : core(members, bytes, options, device),
        rule_(rule),
        updater_(this->device(), members.ranks(), options, this->owned(options.offload),
                 kernels_for(this->accumulates())) {
    detail::require_suitable_storage<Rule, typename stored::state>();
    for (const tensor_id tensor : this->layout().tensors()) {
      const tensor_spec& spec = this->layout().tensor(tensor);
      largest_factors_ = detail::larger_of(largest_factors_, {spec.lr_factor, spec.decay_factor});
    }
    set_rule(rule);
  } catch (const std::exception& failure) {
    detail::first_text(members.ranks(),
                       detail::concat(failure.what(), " (on rank ", members.ranks().rank(), ")"));
  }

  static typename updater::kernels kernels_for(bool accumulates) {
    if (accumulates) {
      return updater::template kernels_for<typename stored::template with_gradient<float>>();
    }
    return updater::template kernels_for<stored>();
  }

  void update(const step_context& context, std::size_t wave) override {
    updater_.apply(rule_, context, wave);
  }

  [[nodiscard]] memory_plan update_memory() const override { return updater_.memory(); }

  [[nodiscard]] std::uint64_t rule_checksum() const override {
    return detail::checksum_of_rule(rule_);
  }

  [[nodiscard]] detail::rule_summary summarize_rule() const override {
    return detail::summary_of(rule_);
  }

  Rule rule_;
  tensor_factors largest_factors_{0.0, 0.0};
  updater updater_;
};

}  // namespace shardstep
