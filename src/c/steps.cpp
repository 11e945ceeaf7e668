// Steps, norms and conversions on the caller's arrays.

#include <variant>
#include <vector>

#include <shardstep/training/clipping.hpp>

#include "handles.hpp"

namespace shardstep::detail::c {
namespace {

step_call call_from(const shardstep_context* context, shardstep_precision precision,
                    const shardstep_arrays* arrays) {
  return {context_from(context), precision_from(precision), *non_null("arrays", arrays)};
}

}  // namespace

extern "C" {

void shardstep_device_destroy(shardstep_device* device) { delete device; }

shardstep_status shardstep_step(const shardstep_device* device, const shardstep_rule* rule,
                                const shardstep_context* context, shardstep_precision precision,
                                const shardstep_arrays* arrays) {
  return guarded([&] {
    const step_call call = call_from(context, precision, arrays);
    non_null("the device", device)->step(rule_from(rule), call);
  });
}

shardstep_status shardstep_step_rows(const shardstep_device* device, const shardstep_rule* rule,
                                     const shardstep_context* context,
                                     shardstep_precision precision, const shardstep_arrays* arrays,
                                     const int64_t* rows, size_t row_count, size_t width) {
  return guarded([&] {
    const step_call call = call_from(context, precision, arrays);
    const auto listed = array_of<const std::int64_t>("rows", rows, row_count);
    non_null("the device", device)->step_rows(row_rule_from(rule), call, listed, width);
  });
}

shardstep_status shardstep_muon_scratch_create(const shardstep_device* device,
                                               const shardstep_tensor_spec* tensors, size_t count,
                                               shardstep_muon_scratch** scratch) {
  return create(scratch, [&] {
    std::vector<tensor_shape> shapes;
    for (const tensor_spec& tensor : tensors_from(tensors, count)) {
      shapes.push_back(tensor.shape);
    }
    return non_null("the device", device)->make_muon_scratch(shapes);
  });
}

void shardstep_muon_scratch_destroy(shardstep_muon_scratch* scratch) { delete scratch; }

shardstep_status shardstep_step_muon(shardstep_muon_scratch* scratch, const shardstep_rule* rule,
                                     const shardstep_context* context,
                                     shardstep_precision precision, const shardstep_arrays* arrays,
                                     const shardstep_tensor_spec* tensor) {
  return guarded([&] {
    const step_call call = call_from(context, precision, arrays);
    const builtin_rule read = rule_from(rule);
    if (!std::holds_alternative<muon>(read)) {
      fail("the rule is not muon; call shardstep_step");
    }
    non_null("the scratch", scratch)->step(std::get<muon>(read), call, tensor_from(tensor));
  });
}

shardstep_status shardstep_grad_norm(const shardstep_device* device, shardstep_element element,
                                     const void* gradient, size_t size, double* norm) {
  return guarded([&] {
    *non_null("norm", norm) =
        non_null("the device", device)->grad_norm(format_from("element", element), gradient, size);
  });
}

double shardstep_clip_factor(double norm, double limit) { return clip_factor(norm, limit); }

shardstep_status shardstep_convert(const shardstep_device* device, shardstep_element from_element,
                                   const void* from, shardstep_element to_element, void* to,
                                   size_t size) {
  return guarded([&] {
    non_null("the device", device)
        ->convert(format_from("from_element", from_element), from,
                  format_from("to_element", to_element), to, size);
  });
}
}
}  // namespace shardstep::detail::c
