// The ZeRO optimizer.

#include <algorithm>
#include <memory>
#include <utility>

#include "handles.hpp"

namespace shardstep::detail::c {
namespace {

/// C's arrays have no types, so a list was read as if all weights had the working type.
caller_buffers with_fp32_tensors(const caller_buffers& lent, const layout& model) {
  std::vector<lent_pair> arrays = arrays_of(lent);
  for (std::size_t i = 0; !is_flat(lent) && i < std::min(arrays.size(), model.tensors().size());
       ++i) {
    if (any_span& weights = arrays[i].weights; model.tensor(tensor_id{i}).keep_fp32) {
      weights = {format::fp32, {weights.bytes.data(), weights.size() * sizeof(float)}};
    }
  }
  return {std::move(arrays), is_flat(lent)};
}

std::unique_ptr<shardstep_optimizer> make_optimizer(engine_call call, const shardstep_ranks* ranks,
                                                    const shardstep_device& device) {
  if (call.options.buffers) {
    call.options.buffers = with_fp32_tensors(*call.options.buffers, call.model);
  }
  const std::size_t units = call.model.units().size();
  auto made =
      std::make_unique<shardstep_optimizer>(shardstep_optimizer{*non_null("ranks", ranks),
                                                                {},
                                                                call.options.buffers.has_value(),
                                                                std::vector<lease_ptr>(units),
                                                                std::vector<lease_ptr>(units)});
  made->typed = device.make_engine(std::move(call), ranks->ref);
  return made;
}

const layout& model_in(const shardstep_optimizer* optimizer) {
  return engine_in(optimizer).split().layout();
}

const unit_spec& unit_in(const shardstep_optimizer* optimizer, std::size_t unit) {
  return model_in(optimizer).unit(unit_id{unit});
}

/// The caller's room for a pointer to each of a unit's tensors.
template <class Pointer>
std::span<Pointer> pointers_for(const unit_spec& unit, Pointer* pointers, std::size_t count) {
  if (count != unit.tensors.size()) {
    fail("unit '", unit.name, "' has ", unit.tensors.size(), " tensors, but count is ", count,
         "; give room for one pointer to each");
  }
  return array_of<Pointer>("the array of pointers", pointers, count);
}

[[noreturn]] void fail_as_closed(const unit_spec& unit) {
  fail("the gradients of unit '", unit.name, "' are not open; call shardstep_open_gradients first");
}

const shardstep_report* keep_report(kept_results& kept, step_report report) {
  kept.report = std::move(report);
  kept.norms.clear();
  for (const tensor_norms norms : kept.report.norms) {
    kept.norms.push_back({norms.gradient, norms.weights});
  }
  const step_report& made = kept.report;
  kept.shown_report = {made.step,
                       made.grad_norm,
                       made.clip_factor,
                       made.loss_scale,
                       made.skipped,
                       made.non_finite_tensor.c_str(),
                       kept.norms.empty() ? nullptr : kept.norms.data()};
  return &kept.shown_report;
}

}  // namespace

extern "C" {

shardstep_status shardstep_optimizer_create(const shardstep_layout* layout,
                                            const shardstep_rule* rules, size_t rule_count,
                                            shardstep_precision precision, int stage,
                                            shardstep_ranks* ranks,
                                            const shardstep_options* options,
                                            shardstep_optimizer** optimizer) {
  return create(optimizer, [&] {
    const precision_id id = precision_from(precision);
    const job_options job = options_from(options, id);
    return make_optimizer({non_null("the layout", layout)->model, groups_from(rules, rule_count),
                           id, zero_stage{stage}, job.options},
                          ranks, *job.device);
  });
}

shardstep_status shardstep_optimizer_create_flat(void* weights, void* gradients, size_t size,
                                                 const shardstep_rule* rule,
                                                 shardstep_precision precision, int stage,
                                                 shardstep_ranks* ranks,
                                                 const shardstep_options* options,
                                                 shardstep_optimizer** optimizer) {
  return create(optimizer, [&] {
    const precision_id id = precision_from(precision);
    const job_options job = options_from(options, id);
    engine_call call{{}, groups_from(rule, 1), id, zero_stage{stage}, job.options};
    if (rule->kind == SHARDSTEP_LAMB || rule->kind == SHARDSTEP_MUON) {
      fail("lamb and muon work on whole tensors; give shardstep_optimizer_create their layout");
    }
    if (call.options.buffers) {
      fail("the options have buffers too; leave those out, or call shardstep_optimizer_create");
    }
    const shardstep_buffers flat{weights, size, gradients, size};
    call.options.buffers = buffers_from({&flat, 1}, id);
    call.model.add_unit("model", {{.name = "weights", .shape = {size}}});
    return make_optimizer(std::move(call), ranks, *job.device);
  });
}

void shardstep_optimizer_destroy(shardstep_optimizer* optimizer) { delete optimizer; }

shardstep_status shardstep_initialize(shardstep_optimizer* optimizer, shardstep_fill fill,
                                      void* user) {
  return guarded([&] {
    non_null("fill", fill);
    engine_in(optimizer).initialize([&](tensor_id tensor, size_t first, std::span<float> values) {
      if (const int code = fill(user, index_of(tensor), first, values.data(), values.size());
          code != 0) {
        fail<error>("fill returned ", code, " for '", model_in(optimizer).tensor(tensor).name, "'");
      }
    });
  });
}

shardstep_status shardstep_adopt_weights(shardstep_optimizer* optimizer) {
  return guarded([&] { engine_in(optimizer).adopt_weights(); });
}

shardstep_status shardstep_gather(shardstep_optimizer* optimizer, size_t unit, const void** weights,
                                  size_t count) {
  return guarded([&] {
    const auto pointers = pointers_for(unit_in(optimizer, unit), weights, count);
    optimizer->gathered[unit] = engine_in(optimizer).gather(unit_id{unit});
    std::copy_n(optimizer->gathered[unit]->tensors.begin(), count, pointers.begin());
  });
}

shardstep_status shardstep_release(shardstep_optimizer* optimizer, size_t unit) {
  return guarded([&] {
    const unit_spec& spec = unit_in(optimizer, unit);
    if (!optimizer->gathered[unit]) {
      fail("unit '", spec.name, "' is not gathered; release it once, after shardstep_gather");
    }
    optimizer->gathered[unit].reset();
  });
}

shardstep_status shardstep_open_gradients(shardstep_optimizer* optimizer, size_t unit, bool zeroed,
                                          void** gradients, size_t count) {
  return guarded([&] {
    const unit_spec& spec = unit_in(optimizer, unit);
    const auto pointers = pointers_for(spec, gradients, count);
    if (optimizer->open[unit]) {
      fail("the gradients of '", spec.name, "' are already open; keep the pointers that you got");
    }
    optimizer->open[unit] = engine_in(optimizer).open_gradients(
        unit_id{unit}, zeroed ? gradient_start::zero : gradient_start::unset);
    for (std::size_t i = 0; i < count; ++i) {
      const bool is_frozen = model_in(optimizer).tensor(spec.tensors[i]).frozen;
      pointers[i] = is_frozen ? nullptr : optimizer->open[unit]->tensors[i];
    }
  });
}

shardstep_status shardstep_mark_unused(shardstep_optimizer* optimizer, size_t tensor) {
  return guarded([&] {
    const std::size_t unit = index_of(model_in(optimizer).unit_of(tensor_id{tensor}));
    if (const lease_ptr& open = optimizer->open[unit]) {
      unit_view<float>(open).mark_unused(tensor_id{tensor});  // No element is touched.
    } else if (optimizer->has_caller_buffers) {
      engine_in(optimizer).mark_unused(tensor_id{tensor});
    } else {
      fail_as_closed(unit_in(optimizer, unit));
    }
  });
}

shardstep_status shardstep_reduce(shardstep_optimizer* optimizer, size_t unit) {
  return guarded([&] {
    const unit_spec& spec = unit_in(optimizer, unit);
    if (lease_ptr& open = optimizer->open[unit]) {
      engine_in(optimizer).reduce(*open);
      open.reset();
    } else if (optimizer->has_caller_buffers) {
      engine_in(optimizer).reduce(unit_id{unit});
    } else {
      fail_as_closed(spec);
    }
  });
}

shardstep_status shardstep_discard_gradients(shardstep_optimizer* optimizer) {
  return guarded([&] {
    std::ranges::fill(non_null("the optimizer", optimizer)->open, nullptr);
    engine_in(optimizer).discard_gradients();
  });
}

shardstep_status shardstep_optimizer_step(shardstep_optimizer* optimizer,
                                          const shardstep_step_options* options,
                                          const shardstep_report** report) {
  return guarded([&] {
    const std::vector<lease_ptr>& open = non_null("the optimizer", optimizer)->open;
    for (std::size_t unit = 0; unit < open.size(); ++unit) {
      if (open[unit]) {
        fail("the gradients of '", unit_in(optimizer, unit).name,
             "' are still open; call shardstep_reduce or shardstep_discard_gradients first");
      }
    }
    step_report made = engine_in(optimizer).step(step_options_from(options));
    give(report, keep_report(optimizer->kept, std::move(made)));
  });
}

shardstep_status shardstep_swap_in_ema(shardstep_optimizer* optimizer) {
  return guarded([&] { engine_in(optimizer).swap_ema(true); });
}

shardstep_status shardstep_swap_out_ema(shardstep_optimizer* optimizer) {
  return guarded([&] { engine_in(optimizer).swap_ema(false); });
}

shardstep_status shardstep_read(shardstep_optimizer* optimizer, size_t tensor, size_t first,
                                float* values, size_t count) {
  return guarded([&] {
    engine_in(optimizer).read(tensor_id{tensor}, first, array_of<float>("values", values, count));
  });
}

shardstep_status shardstep_write(shardstep_optimizer* optimizer, size_t tensor, size_t first,
                                 const float* values, size_t count) {
  return guarded([&] {
    engine_in(optimizer).write(tensor_id{tensor}, first,
                               array_of<const float>("values", values, count));
  });
}

shardstep_status shardstep_read_state(shardstep_optimizer* optimizer, size_t state, size_t tensor,
                                      size_t first, float* values, size_t count) {
  return guarded([&] {
    engine_in(optimizer).read_state(state, tensor_id{tensor}, first,
                                    array_of<float>("values", values, count));
  });
}

shardstep_status shardstep_write_state(shardstep_optimizer* optimizer, size_t state, size_t tensor,
                                       size_t first, const float* values, size_t count) {
  return guarded([&] {
    engine_in(optimizer).write_state(state, tensor_id{tensor}, first,
                                     array_of<const float>("values", values, count));
  });
}

shardstep_status shardstep_set_lr(shardstep_optimizer* optimizer, double lr) {
  return guarded([&] { engine_in(optimizer).rules().set_lr(lr); });
}

shardstep_status shardstep_group_lr(const shardstep_optimizer* optimizer, size_t group,
                                    double* lr) {
  return guarded([&] { *non_null("lr", lr) = engine_in(optimizer).rules()[group].lr(); });
}

shardstep_status shardstep_set_group_lr(shardstep_optimizer* optimizer, size_t group, double lr) {
  return guarded([&] { engine_in(optimizer).rules()[group].set_lr(lr); });
}

shardstep_status shardstep_set_group_rule(shardstep_optimizer* optimizer, size_t group,
                                          const shardstep_rule* rule) {
  return guarded([&] {
    rule_ops& held = engine_in(optimizer).rules()[group];
    optimizer->typed.set_rule(held, rule_from(rule));
  });
}

shardstep_status shardstep_loss_scale(const shardstep_optimizer* optimizer, double* scale) {
  return guarded(
      [&] { *non_null("scale", scale) = engine_in(optimizer).control().scaler.scale(); });
}

shardstep_status shardstep_step_count(const shardstep_optimizer* optimizer, int64_t* steps) {
  return guarded([&] { *non_null("steps", steps) = engine_in(optimizer).control().steps; });
}

shardstep_status shardstep_steps_of(const shardstep_optimizer* optimizer, size_t tensor,
                                    int64_t* steps) {
  return guarded(
      [&] { *non_null("steps", steps) = engine_in(optimizer).step_count(tensor_id{tensor}); });
}

shardstep_status shardstep_set_step_count(shardstep_optimizer* optimizer, int64_t steps) {
  return guarded([&] { engine_in(optimizer).set_step_count(steps); });
}

shardstep_status shardstep_set_steps_of(shardstep_optimizer* optimizer, size_t tensor,
                                        int64_t steps) {
  return guarded([&] { engine_in(optimizer).set_step_count(tensor_id{tensor}, steps); });
}

shardstep_status shardstep_memory(const shardstep_optimizer* optimizer, shardstep_plan* plan) {
  return guarded([&] { write_plan(engine_in(optimizer).memory(), plan); });
}
}
}  // namespace shardstep::detail::c
