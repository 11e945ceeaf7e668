#pragma once

// Each collective member has the same three parts: it refuses a bad call before anything is logged
// or changed, opens a `lockstep::call`, and does its work on the stores inside that.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/device/cpu_queue.ipp>
#include <shardstep/zero/detail/engine/admission.hpp>
#include <shardstep/zero/detail/engine/engine.hpp>
#include <shardstep/zero/detail/store/ema_store.hpp>
#include <shardstep/zero/detail/store/gradient_store.hpp>
#include <shardstep/zero/detail/store/state_store.hpp>
#include <shardstep/zero/detail/store/weight_store.hpp>
#include <shardstep/zero/detail/update/sharded_muon.hpp>
#include <shardstep/zero/detail/update/tensor_turns.hpp>
#include <shardstep/zero/detail/update/updater.hpp>

namespace shardstep::detail {

/// The elements [first, first + count) of a tensor. Throws if it does not have them.
inline piece checked_piece(const layout& model, tensor_id tensor, std::size_t first,
                           std::size_t count) {
  const tensor_spec& spec = model.tensor(tensor);
  if (first > spec.size() || count > spec.size() - first) {
    fail(count, " elements from index ", first, " do not fit in tensor '", spec.name, "' of ",
         spec.size());
  }
  return {tensor, {first, first + count}};
}

inline loss_scaler scaler_for(const engine_setup& setup) {
  const bool scaled = setup.formats.gradient == format::fp16;
  return loss_scaler(
      setup.options.loss_scale.value_or(scaled ? loss_scaling{} : loss_scaling::fixed(1.0)));
}

/// Each group needs a tensor too. A rule that no tensor names would do nothing, and its tensors
/// would quietly get another.
inline void require_something_to_train(const layout& model, const rule_set& rules) {
  if (model.trainable_parameters() == 0) {
    fail("there is nothing to train: all ", model.tensors().size(),
         " tensors of the layout are frozen or empty; for such a model, use frozen_model");
  }
  std::vector<bool> is_named(rules.size());
  for (const tensor_id tensor : model.tensors()) {
    is_named[checked_group(model.tensor(tensor), rules.size())] = true;
  }
  for (std::size_t group = 0; group < rules.size(); ++group) {
    if (!is_named[group]) {
      fail("no tensor is in group ", group, ", whose rule is ", rules[group].name,
           "; set the group of its tensors in the layout, or leave the rule out");
    }
  }
}

inline collective_call call_on(operation what, piece part, std::uint64_t more_arguments = 0) {
  return {what, index_of(part.tensor),
          checksum(part.range.begin, checksum(part.range.end, more_arguments))};
}

// The step.

SHARDSTEP_DETAIL_BODY step_report engine::step(step_options options) {
  const gpu_scope here = enter(changes::trained_arrays);
  check_non_negative("the step", "grad_scale", options.grad_scale);
  check_grad_scale(options.grad_scale / control_.scaler.scale());
  require_updatable();
  if (gradients_->sums.array.is_lent()) {
    reduce_lent_gradients();
  }
  require_finishable();

  const auto arguments = checksum(std::bit_cast<std::uint64_t>(options.grad_scale),
                                  checksum(options.report_norms ? 1U : 0U, rules_.checksum()));
  return lockstep_->call({operation::step, 0, arguments}, [&] {
    const gradient_summary gradients = take_norm();
    std::vector<tensor_norms> norms;
    if (options.report_norms) {
      norms = norms_of_tensors(options.grad_scale / control_.scaler.scale());
    }
    const step_decision decision =
        control_.decide(gradients.norm, !gradients.non_finite_tensor, options.grad_scale);
    weights_->end_passes();
    if (!decision.skipped) {
      lockstep_->irrevocably([&] { update(decision); });
    }
    forget_gradients();
    step_report report = report_of(decision, gradients);
    report.norms = std::move(norms);
    return report;
  });
}

/// What needs whole tensors comes first, and then one pass applies every rule element by element.
SHARDSTEP_DETAIL_BODY void engine::update(const step_decision& decision) {
  const profiler_range range(hooks_, "shardstep update");
  const step_context context{decision.step, decision.grad_scale, rounding_seed_};
  turns_->begin(gradients_->sums);
  turns_->find_trust_ratios(*updater_, context);
  const step_inputs inputs{context, turns_->all(), ema_ ? ema_->next_rate() : 0.0F};
  if (muon_) {
    const std::exception_ptr failure = muon_->replace_gradients(inputs);
    lockstep_->all_or_none([&] { failure ? std::rethrow_exception(failure) : void(); });
  }
  updater_->apply(inputs, [&](std::size_t wave) { weights_->publish(wave); });
  weights_->await_published();
}

SHARDSTEP_DETAIL_BODY std::vector<tensor_norms> engine::norms_of_tensors(double unscale) const {
  std::vector<squared_norm> mine;
  for (const tensor_id tensor : split_.layout().tensors()) {
    mine.push_back(gradients_->sums.own_norm(tensor));
    mine.push_back(weights_->own_norm(tensor));
  }
  const std::vector<double> whole = norms_over_ranks(states_->queue, *topology_, std::move(mine));
  std::vector<tensor_norms> norms(whole.size() / 2);
  for (std::size_t i = 0; i < norms.size(); ++i) {
    norms[i] = {whole[2 * i] * unscale, whole[(2 * i) + 1]};
  }
  return norms;
}

SHARDSTEP_DETAIL_BODY std::int64_t engine::step_count(tensor_id tensor) const {
  return split_.layout().tensor(tensor).frozen ? 0 : control_.steps - turns_->missed_steps(tensor);
}

SHARDSTEP_DETAIL_BODY gradient_summary engine::take_norm() {
  const profiler_range range(hooks_, "shardstep norm");
  return gradients_->finish();
}

SHARDSTEP_DETAIL_BODY void engine::forget_gradients() {
  gradients_->clear();
  if (updater_) {
    updater_->cancel_downloads();
  }
}

SHARDSTEP_DETAIL_BODY step_report engine::report_of(const step_decision& decision,
                                                    const gradient_summary& gradients) {
  step_report report = decision.report();
  if (gradients.non_finite_tensor) {
    report.non_finite_tensor = split_.layout().tensor(*gradients.non_finite_tensor).name;
  }
  // An infinite weight spoils the gradients at any loss scale. A fixed scale is never exhausted, so
  // there the weights are searched once steps keep being skipped.
  constexpr std::int64_t suspicious_skips = 8;
  skips_in_a_row_ = decision.skipped ? skips_in_a_row_ + 1 : 0;
  const bool is_stuck = skips_in_a_row_ >= suspicious_skips && formats_.working == format::fp16 &&
                        !control_.scaler.settings().dynamic;
  if (decision.scale_exhausted || is_stuck) {
    if (const auto weight = weights_->first_non_finite()) {
      fail<loss_scale_error>(
          "the weight '", split_.layout().tensor(weight->first).name, "' has reached ",
          weight->second, ", which is not finite in ", format_name(formats_.working),
          ", so the gradient of '", report.non_finite_tensor, "' overflows at the loss scale of ",
          decision.loss_scale, "; weights and states are those of step ", decision.step, "; ",
          decision.step == 0 ? "check the weights that were set"
                             : "lower the rate, add weight decay, or train in bf16");
    }
  }
  if (decision.scale_exhausted) {
    fail_at_minimum_scale(concat("the gradient of '", report.non_finite_tensor, "'"), decision);
  }
  return report;
}

// The passes.

SHARDSTEP_DETAIL_BODY lease_ptr engine::gather(unit_id unit) {
  const gpu_scope here = enter();
  const profiler_range range(hooks_, "shardstep gather");
  const std::pair<lease_ptr, bool> taken = weights_->take_lease(unit);
  const bool held_already = taken.second;
  const auto work = [&] {
    if (!held_already) {
      weights_->gather(*taken.first);
    }
    return poisons_ ? poisoned_on_release(taken.first) : taken.first;
  };
  return split_.stage().shards_gradients()
             ? lockstep_->call({operation::gather, index_of(unit), held_already ? 1U : 0U}, work)
             : lockstep_->local_call(work);
}

/// A share of the lease that learns when its handle goes. The table has one share, and this
/// another.
SHARDSTEP_DETAIL_BODY lease_ptr engine::poisoned_on_release(lease_ptr held) {
  lease* const shown = held.get();
  return {shown, [this, share = std::move(held)](lease* /*shown*/) mutable {
            try {
              if (!share->orphaned && share.use_count() == 2 && !home_.is_away()) {
                const gpu_scope here = enter();
                weights_->poison(*share);
              }
            } catch (const error&) {  // NOLINT(bugprone-empty-catch): the next call meets it too
            }
            share.reset();
          }};
}

SHARDSTEP_DETAIL_BODY lease_ptr engine::open_gradients(unit_id unit, gradient_start start) {
  const gpu_scope here = enter();
  return gradients_->open(unit, start);
}

SHARDSTEP_DETAIL_BODY void engine::reduce(const lease& gradients) {
  const gpu_scope here = enter();
  const profiler_range range(hooks_, "shardstep reduce");
  const collective_call made{operation::reduce, index_of(gradients.unit),
                             gradients_->reductions(gradients)};
  const auto work = [&] {
    gradients_->reduce(gradients);
    if (updater_ && gradients_->is_complete(gradients.unit)) {
      updater_->download_early(placement_of(split_).bucket_of(gradients.unit), *gradients_->queue);
    }
    if (poisons_) {
      gradients_->poison(gradients);
    }
  };
  gradients_->is_collective(gradients.unit) ? lockstep_->call(made, work)
                                            : lockstep_->local_call(work);
}

SHARDSTEP_DETAIL_BODY void engine::discard_gradients() {
  const gpu_scope here = enter();
  gradients_->require_none_open();
  lockstep_->call({operation::discard}, [&] { forget_gradients(); });
}

// The caller's buffers.

SHARDSTEP_DETAIL_BODY void engine::require_lent(const char* action) const {
  if (!gradients_->sums.array.is_lent()) {
    fail("cannot ", action, " without the caller's buffers; set options.buffers, or use the ",
         "handles that gather and gradients give");
  }
}

/// Each element is taken from the rank that owns it, so ranks that began apart agree afterwards.
SHARDSTEP_DETAIL_BODY void engine::adopt_weights() {
  const gpu_scope here = enter(changes::any_array);
  const char* action = "adopt the caller's weights";
  require_lent(action);
  weights_->require_none_gathered(action);
  require_own_weights(action);
  const auto from_buffers = [&](tensor_id tensor, std::size_t first, std::span<float> values) {
    weights_->arrays.of(tensor).read({tensor, {first, first + values.size()}}, values);
  };
  lockstep_->call({operation::adopt}, [&] {
    if (topology_->replicas() > 1) {
      weights_->copy_first_replica();
    }
    weights_->overwrite(
        [&] { lockstep_->all_or_none([&] { weights_->fill_own_slices(from_buffers); }); });
  });
}

/// A trainer may fill its weights only after it has built the optimizer. A call that sets some of
/// them must not leave the others with a master copy of what was there before.
SHARDSTEP_DETAIL_BODY void engine::adopt_provisional_weights() {
  if (weights_->arrays.is_provisional) {
    adopt_weights();
    weights_->arrays.is_provisional = true;  // The call may yet be refused.
  }
}

SHARDSTEP_DETAIL_BODY void engine::reduce(unit_id unit) {
  require_lent("reduce a unit by its id");
  reduce(*open_gradients(unit, gradient_start::unset));
}

SHARDSTEP_DETAIL_BODY void engine::mark_unused(tensor_id tensor) {
  require_lent("mark a tensor by its id");
  gradients_->mark_unused(tensor);
}

SHARDSTEP_DETAIL_BODY void engine::reduce_lent_gradients() {
  gradients_->require_none_open();
  if (weights_->arrays.is_provisional) {
    adopt_weights();
  }
  for (std::size_t unit = split_.layout().units().size(); unit-- > 0;) {
    if (!gradients_->is_reduced(unit_id{unit})) {
      reduce(unit_id{unit});
    }
  }
}

// Reading and writing.

SHARDSTEP_DETAIL_BODY void engine::initialize(fill_ref fill) {
  const gpu_scope here = enter(changes::any_array);
  weights_->require_none_gathered("initialize");
  require_own_weights("initialize");
  lockstep_->call({operation::initialize}, [&] {
    std::uint64_t filled = 0;
    const auto fill_and_sum = [&](tensor_id tensor, std::size_t first, std::span<float> values) {
      fill(tensor, first, values);
      filled = topology_->replicas() > 1 ? checksum(as_bytes(values), filled) : 0;
    };
    weights_->overwrite([&] {
      lockstep_->all_or_none([&] { weights_->fill_own_slices(fill_and_sum); }, callers_code::fill);
      require_same_in_replicas(filled);
    });
  });
}

/// Replicas exchange only gradients, so they would never notice that they had started apart.
SHARDSTEP_DETAIL_BODY void engine::require_same_in_replicas(std::uint64_t filled) {
  std::vector<std::uint64_t> all;
  if (topology_->replicas() > 1) {
    lockstep_->communicate([&] { all = gather_values(lockstep_->ranks(), filled); });
  }
  for (std::size_t rank = topology_->shards; rank < all.size(); ++rank) {
    if (const std::size_t twin = rank % topology_->shards; all[rank] != all[twin]) {
      fail("the fill gave rank ", rank, " other weights than rank ", twin,
           "; with replicas, make its values depend only on the tensor and the index");
    }
  }
}

SHARDSTEP_DETAIL_BODY void engine::read(tensor_id tensor, std::size_t first,
                                        std::span<float> values) {
  const gpu_scope here = enter();
  const piece source = checked_piece(split_.layout(), tensor, first, values.size());
  weights_->require_initialized("read");
  lockstep_->call(call_on(operation::read, source),
                  [&] { read_weights(source, values, audience::all_ranks); });
}

SHARDSTEP_DETAIL_BODY void engine::read_weights(piece source, std::span<float> values,
                                                audience readers) const {
  const bool is_averaged =
      ema_ && ema_->is_swapped_in && !split_.layout().tensor(source.tensor).frozen;
  is_averaged ? ema_->read(source, values, readers) : weights_->read(source, values, readers);
}

SHARDSTEP_DETAIL_BODY void engine::write(tensor_id tensor, std::size_t first,
                                         std::span<const float> values) {
  const gpu_scope here = enter(changes::any_array);
  const piece target = checked_piece(split_.layout(), tensor, first, values.size());
  weights_->require_none_gathered("write");
  require_own_weights("write");
  adopt_provisional_weights();
  lockstep_->call(
      call_on(operation::write, target, topology_->ranks > 1 ? checksum(as_bytes(values)) : 0),
      [&] { weights_->write(target, values); });
}

SHARDSTEP_DETAIL_BODY void engine::write_from_first_rank(tensor_id tensor,
                                                         std::span<float> values) {
  const gpu_scope here = enter(changes::any_array);
  const piece target = checked_piece(split_.layout(), tensor, 0, values.size());
  weights_->require_none_gathered("write");
  adopt_provisional_weights();
  lockstep_->call(call_on(operation::write, target), [&] {
    lockstep_->communicate([&] { lockstep_->ranks().broadcast(as_writable_bytes(values), 0); });
    weights_->write(target, values);
  });
}

SHARDSTEP_DETAIL_BODY void engine::read_state(std::size_t state, tensor_id tensor,
                                              std::size_t first, std::span<float> values) {
  const gpu_scope here = enter();
  const piece source = checked_state(state, tensor, first, values.size());
  lockstep_->call(call_on(operation::read_state, source, state),
                  [&] { states_->read(state, source, values); });
}

SHARDSTEP_DETAIL_BODY void engine::write_state(std::size_t state, tensor_id tensor,
                                               std::size_t first, std::span<const float> values) {
  const gpu_scope here = enter(changes::trained_arrays);
  const piece target = checked_state(state, tensor, first, values.size());
  lockstep_->call(call_on(operation::write_state, target, checksum(as_bytes(values), state)), [&] {
    lockstep_->all_or_none([&] { states_->require_storable(state, target, values); });
    states_->write(state, target, values);
  });
}

SHARDSTEP_DETAIL_BODY piece engine::checked_state(std::size_t state, tensor_id tensor,
                                                  std::size_t first, std::size_t count) const {
  const piece checked = checked_piece(split_.layout(), tensor, first, count);
  static_cast<void>(states_->array_of(tensor, state));
  if (const tensor_spec& spec = split_.layout().tensor(tensor); spec.frozen) {
    fail("tensor '", spec.name, "' is frozen and has no state");
  }
  return checked;
}

SHARDSTEP_DETAIL_BODY void engine::set_step_count(std::int64_t steps) {
  const gpu_scope here = enter();
  if (steps < 0 || steps >= std::int64_t{1} << 53U) {
    fail("cannot set the step count to ", steps, "; give a count from 0 to 2^53 - 1");
  }
  lockstep_->call({operation::set_step_count, 0, static_cast<std::uint64_t>(steps)}, [&] {
    control_.steps = steps;
    for (const tensor_id tensor : split_.layout().tensors()) {
      turns_->set_missed_steps(tensor, 0);
    }
  });
}

SHARDSTEP_DETAIL_BODY void engine::set_step_count(tensor_id tensor, std::int64_t steps) {
  const gpu_scope here = enter();
  const tensor_spec& spec = split_.layout().tensor(tensor);
  if (spec.frozen) {
    fail("tensor '", spec.name, "' is frozen and has no steps");
  }
  if (steps < 0 || steps > control_.steps) {
    fail("tensor '", spec.name, "' cannot have had ", steps, " of the optimizer's ", control_.steps,
         " steps; first call set_step_count with the largest count");
  }
  lockstep_->call({operation::set_steps_of, index_of(tensor), static_cast<std::uint64_t>(steps)},
                  [&] { turns_->set_missed_steps(tensor, control_.steps - steps); });
}

// The moving average.

SHARDSTEP_DETAIL_BODY void engine::swap_ema(bool in) {
  const gpu_scope here = enter(changes::trained_arrays);
  const char* action = in ? "swap the EMA in" : "swap the EMA out";
  if (!ema_) {
    fail("cannot ", action, ": this optimizer keeps none; set options.ema_decay");
  }
  if (ema_->is_swapped_in == in) {
    fail("cannot ", action, ": it is ", in ? "in" : "out", " already");
  }
  if (ema_->updates == 0) {
    fail("cannot ", action, ": it has no values before its first step");
  }
  weights_->require_initialized(action);
  weights_->require_none_gathered(action);
  lockstep_->call({in ? operation::swap_in_ema : operation::swap_out_ema}, [&] { ema_->swap(in); });
}

SHARDSTEP_DETAIL_BODY void engine::require_own_weights(const char* action) const {
  if (ema_ && ema_->is_swapped_in) {
    fail("cannot ", action, " while the EMA is in the weights' place; call swap_out_ema first");
  }
}

// The parts of a step, for containers.

SHARDSTEP_DETAIL_BODY void engine::require_updatable() const {
  weights_->require_initialized("step");
  weights_->require_none_gathered("step");
  require_own_weights("step");
}
SHARDSTEP_DETAIL_BODY void engine::require_finishable() const { gradients_->require_finishable(); }
SHARDSTEP_DETAIL_BODY void engine::require_none_open() const { gradients_->require_none_open(); }
SHARDSTEP_DETAIL_BODY void engine::clear_gradients() {
  const gpu_scope here = enter();
  forget_gradients();
}

SHARDSTEP_DETAIL_BODY gradient_summary engine::finish_gradients() {
  const gpu_scope here = enter();
  gradients_->require_finishable();
  return lockstep_->call({operation::finish}, [&] { return take_norm(); });
}

SHARDSTEP_DETAIL_BODY void engine::publish() {
  const gpu_scope here = enter();
  weights_->require_none_gathered("publish");
  lockstep_->call({operation::publish}, [&] {
    weights_->end_passes();
    weights_->publish_all();
    weights_->await_published();
  });
}

SHARDSTEP_DETAIL_BODY std::span<std::byte> engine::owned(owned_array array, piece mine,
                                                         std::size_t state) const {
  const gpu_scope here = enter();
  switch (array) {
    case owned_array::working:
      return weights_->arrays.trained.bytes_at(mine);
    case owned_array::updated:
      return weights_->arrays.updated().bytes_at(mine);
    case owned_array::master:
      return weights_->arrays.authoritative(mine.tensor).bytes_at(mine);
    case owned_array::state:
      return states_->array_of(mine.tensor, state).bytes_at(mine);
    default:
      break;
  }
  const shard_array& sums = gradients_->sums.array;
  if (sums.type() != (array == owned_array::accumulated ? format::fp32 : formats_.gradient)) {
    fail("with max_micro_batches = ", gradients_->max_micro_batches, ", read gradients with ",
         array == owned_array::accumulated ? "owned()" : "accumulated()");
  }
  return sums.bytes_at(mine);
}

SHARDSTEP_DETAIL_BODY const traffic_counters& engine::traffic() const {
  return lockstep_->traffic();
}
SHARDSTEP_DETAIL_BODY std::string engine::file_io() const { return updater_->file_io(); }

SHARDSTEP_DETAIL_BODY std::string engine::exchange_in_use() const {
  const topology& ranks = *topology_;
  if (ranks.ranks == 1) {
    return "";
  }
  std::string text = shared_ ? "in place" : "copying, because " + reason_to_copy_;
  if (ranks.is_native) {
    return text + "; native sums, whose bits may differ between runs";
  }
  if (ranks.sum_group != ranks.built_group) {
    return concat(text, "; sums in groups of ", ranks.sum_group, ", as in the checkpoint");
  }
  if (ranks.sum_group < ranks.shards) {
    text += concat("; sums in groups of ", ranks.sum_group,
                   ranks.groups_span_hosts ? ", which span hosts" : "");
  }
  return text;
}

// Construction.

SHARDSTEP_DETAIL_BODY gpu_scope engine::enter() const {
  if (!is_self_contained_) {
    home_.require_home("optimizer");
  }
  return {hooks_, gpu_};
}

SHARDSTEP_DETAIL_BODY gpu_scope engine::enter(changes what) const {
  if (saving_) {
    what == changes::any_array ? saving_->await_end() : saving_->await_trained_arrays();
  }
  return enter();
}

SHARDSTEP_DETAIL_BODY std::unique_ptr<engine> engine::create_frozen(
    const layout& model, format working, zero_stage stage, communicator_ref ranks,
    zero_options options, device_ops device) {
  if (options.buffers) {
    fail("a frozen model cannot take the caller's buffers; reset options.buffers");
  }
  // The options may be a trainer's, of whose offload only that of the weights applies.
  options.offload.states = options.offload.weights;
  options.offload.gradients = tier::device;
  options.ema_decay.reset();
  layout frozen;
  for (const unit_id unit : model.units()) {
    std::vector<tensor_spec> specs;
    for (const tensor_id tensor : model.unit(unit).tensors) {
      specs.emplace_back(model.tensor(tensor)).frozen = true;
    }
    frozen.add_unit(model.unit(unit).name, std::move(specs));
  }
  const std::size_t width = with_element(working, [](auto element) { return sizeof element; });
  const storage_formats formats{
      working,
      format::none,
      working,
      {.weight = width, .master = 0, .gradient = width, .state_count = 0}};
  return create({}, std::move(frozen), stage, {ranks, options, formats, std::move(device)});
}

SHARDSTEP_DETAIL_BODY std::unique_ptr<engine> engine::create(rule_set&& rules, layout&& model,
                                                             zero_stage stage,
                                                             const engine_setup& setup) {
  std::unique_ptr<engine> made(new engine(std::move(rules), std::move(model), stage, setup));
  if (setup.options.buffers) {
    made->adopt_weights();
    made->weights_->arrays.is_provisional = true;
  }
  return made;
}

SHARDSTEP_DETAIL_BODY engine::engine(rule_set&& rules, layout&& model, zero_stage stage,
                                     const engine_setup& setup)
    : rules_(std::move(rules)),
      formats_(setup.formats),
      control_{setup.options.max_grad_norm, scaler_for(setup)},
      rounding_seed_(setup.options.rounding_seed),
      history_{{}, rounding_seed_},
      split_(std::move(model), stage,
             setup.ranks.rank() % checked_shards(setup.options, setup.ranks.size()),
             setup.ranks.size() / std::max(setup.options.replicas, 1),
             buckets_for(setup.options, setup.on_gpu())) {
  check_non_negative("the optimizer", "max_grad_norm", control_.max_grad_norm);
  if (rules_.size() > 0) {
    require_something_to_train(split_.layout(), rules_);
  }
  build(stores::all, setup);
}

SHARDSTEP_DETAIL_BODY engine::engine(stores held, const partition& split, const engine_setup& setup)
    : formats_(setup.formats), control_{0.0, loss_scaler(loss_scaling::fixed(1.0))}, split_(split) {
  if (checked_shards(setup.options, setup.ranks.size()) != setup.ranks.size()) {
    fail("a container cannot have replicas; use sharded_optimizer");
  }
  if (setup.options.buffers) {
    fail("a container cannot take the caller's buffers; use sharded_optimizer");
  }
  if (split.rank() != setup.ranks.rank() || split.world_size() != setup.ranks.size()) {
    fail("the partition is for rank ", split.rank(), " of ", split.world_size(),
         " but the communicator is rank ", setup.ranks.rank(), " of ", setup.ranks.size());
  }
  build(held, setup);
}

/// The ranks check that they have the same settings, then that those fit, and only then allocate.
SHARDSTEP_DETAIL_BODY void engine::build(stores held, const engine_setup& setup) {
  hooks_ = setup.device.hooks;
  gpu_ = setup.device.gpu;
  poisons_ = setup.options.poison_released;
  std::string settings =
      held == stores::all ? describe_update(rules_, control_, rounding_seed_) : "";
  settings += describe_stores(held, formats_, setup.options) + describe_partition(split_);
  const bool uses_files = setup.options.offload.states == tier::disk;
  is_self_contained_ = setup.ranks.size() == 1 && !uses_files && !setup.on_gpu();
  lockstep_ = std::make_unique<lockstep>(split_.layout(), setup.ranks, settings, uses_files);

  // The folder may differ between ranks, and so may what is wrong with it.
  lockstep_->all_or_none([&] { check_offload_to_run(setup.options.offload, split_.stage()); });
  check_lending(setup.options, split_.stage());
  std::optional<lent_tensors> lent;
  if (const std::optional<caller_buffers>& buffers = setup.options.buffers) {
    lockstep_->all_or_none([&] { lent.emplace(split_.layout(), formats_, *buffers); });
    std::string sharers;
    lockstep_->communicate([&] { sharers = lent->shared_with_another(lockstep_->ranks()); });
    lockstep_->all_or_none([&] { sharers.empty() ? void() : fail(sharers); });
  }
  if (setup.options.reduce_at_step && split_.stage().shards_gradients()) {
    fail("reduce_at_step needs whole gradients, and so ZeRO stage 0 or 1, not stage ",
         split_.stage().number());
  }
  job_shape job{formats_.bytes, split_.stage(), setup.ranks.size(), setup.on_gpu(), setup.options};
  job.groups = rules_.bytes();
  const bool whole_tensors =
      !muon_tensors(split_.layout(), job).empty() || rules_.has_trust_ratio();
  topology_ = std::make_unique<topology>(
      arrange_ranks(*lockstep_, placement_of(split_), held, whole_tensors, job));
  if (held == stores::all) {
    shared_memory shared = admit(*lockstep_, split_, *topology_, job, setup.device);
    shared_ = std::move(shared.start);
    reason_to_copy_ = std::move(shared.obstacle);
  }
  const array_table table(split_, job, held);
  memory_ = table.plan();
  engine_setup with_memory = setup;
  with_memory.shared = shared_.get();
  with_memory.topology = topology_.get();
  with_memory.lent = lent ? &*lent : nullptr;
  lockstep_->all_or_none([&] { allocate(table, held, with_memory); }, callers_code::allocator);
}

SHARDSTEP_DETAIL_BODY void engine::allocate(const array_table& table, stores held,
                                            const engine_setup& setup) {
  if (includes(held, stores::weights)) {
    weights_ = std::make_unique<weight_store>(table, setup, *lockstep_);
  }
  if (includes(held, stores::gradients)) {
    gradients_ = std::make_unique<gradient_store>(table, setup, *lockstep_);
  }
  if (includes(held, stores::states)) {
    states_ = std::make_unique<state_store>(table, setup, *lockstep_);
  }
  if (held == stores::all) {
    turns_ = std::make_unique<tensor_turns>(table, setup, rules_, states_->queue);
  }
  if (rules_.size() > 0) {
    const shard_array& sums = gradients_->sums.array;
    if (setup.options.ema_decay) {
      ema_ = std::make_unique<ema_store>(table, setup, *weights_);
    }
    const owned_pieces owned(table, weights_->arrays, sums, ema_ ? &ema_->array : nullptr,
                             states_->arrays);
    updater_ = std::make_unique<updater>(owned, table, setup, rules_, states_->queue);
    if (setup.options.snapshot_buffer) {
      snapshot_ = std::make_unique<allocation<std::byte>>(
          states_->queue->allocate(tier::host, table.bytes(array_role::snapshot)));
    }
    if (orthogonalizes(table.job)) {
      muon_ = std::make_unique<sharded_muon>(table, setup, rules_, sums, *states_);
    }
  }
}

/// Queued work refers to the stores, so it must end before any of them does.
SHARDSTEP_DETAIL_BODY engine::~engine() {
  const auto abandon = [&] {
    never_destroy(lockstep_, topology_, shared_, weights_, gradients_, states_, ema_, updater_,
                  muon_, snapshot_, saving_);
  };
  if (home_.is_away()) {
    abandon();
    return;
  }
  std::optional<gpu_scope> here;
  try {
    here.emplace(hooks_, gpu_);
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the driver is gone, and its work too
  }
  saving_.reset();
  bool is_at_rest = true;
  for (const checked_queue* queue :
       {weights_ ? &weights_->queue : nullptr, gradients_ ? &gradients_->queue : nullptr,
        states_ ? &states_->queue : nullptr}) {
    is_at_rest = (queue == nullptr || (*queue)->drain()) && is_at_rest;
  }
  if (!is_at_rest) {
    // MPI may still write to the shared memory. On a GPU, freeing anything would wait for the
    // kernel that is stuck.
    hooks_.select_gpu != nullptr ? abandon() : never_destroy(shared_);
  }
  // They go while their GPU is still the current one.
  snapshot_.reset();
  muon_.reset();
  updater_.reset();
  ema_.reset();
  states_.reset();
  gradients_.reset();
  weights_.reset();
}

}  // namespace shardstep::detail
