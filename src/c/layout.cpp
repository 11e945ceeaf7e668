// Layouts, and the memory that one would take.

#include <memory>

#include <shardstep/zero/plan.hpp>

#include "handles.hpp"

namespace shardstep::detail::c {
extern "C" {

shardstep_status shardstep_layout_create(shardstep_layout** layout) {
  return create(layout, [] { return std::make_unique<shardstep_layout>(); });
}

void shardstep_layout_destroy(shardstep_layout* layout) { delete layout; }

shardstep_status shardstep_layout_add_unit(shardstep_layout* layout, const char* name,
                                           const shardstep_tensor_spec* tensors, size_t count) {
  return guarded([&] {
    non_null("the layout", layout)
        ->model.add_unit(non_null("the unit's name", name), tensors_from(tensors, count));
  });
}

shardstep_status shardstep_layout_find_unit(const shardstep_layout* layout, const char* name,
                                            size_t* unit) {
  return guarded([&] {
    *non_null("unit", unit) =
        index_of(non_null("the layout", layout)->model.find_unit(non_null("the name", name)));
  });
}

shardstep_status shardstep_layout_find_tensor(const shardstep_layout* layout, const char* name,
                                              size_t* tensor) {
  return guarded([&] {
    *non_null("tensor", tensor) =
        index_of(non_null("the layout", layout)->model.find_tensor(non_null("the name", name)));
  });
}

shardstep_status shardstep_plan_memory(const shardstep_layout* layout, const shardstep_rule* rules,
                                       size_t rule_count, shardstep_precision precision, int stage,
                                       int rank_count, int flags, const shardstep_options* options,
                                       shardstep_plan* plan) {
  return guarded([&] {
    if ((flags & ~(SHARDSTEP_PLAN_GPU | SHARDSTEP_PLAN_ONE_HOST)) != 0) {
      fail("flags is ", flags, "; give 0, SHARDSTEP_PLAN_GPU, SHARDSTEP_PLAN_ONE_HOST or both");
    }
    const precision_id id = precision_from(precision);
    job_shape job{.stage = zero_stage{stage},
                  .ranks = rank_count,
                  .on_gpu = (flags & SHARDSTEP_PLAN_GPU) != 0,
                  .options = options_from(options, id).options,
                  .one_host = (flags & SHARDSTEP_PLAN_ONE_HOST) != 0};
    for (const builtin_rule& rule : groups_from(rules, rule_count)) {
      job.groups.push_back(parameter_bytes::of(id, rule));
    }
    job.bytes = job.groups.front();
    write_plan(plan_memory(non_null("the layout", layout)->model, job), plan);
  });
}
}
}  // namespace shardstep::detail::c
