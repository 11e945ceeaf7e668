// Instantiates every kernel of Adam, Lion and Adagrad in the 16-byte precisions, and one or two for
// each other rule and storage, for check_ptx.py. The program is linked and never run.

#include <shardstep/cuda/step_state.cuh>
#include <shardstep/rules/adagrad.hpp>
#include <shardstep/rules/adam.hpp>
#include <shardstep/rules/lamb.hpp>
#include <shardstep/rules/lion.hpp>
#include <shardstep/rules/sgd.hpp>

namespace shardstep::detail {
namespace {

template <class Body>
void instantiate() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, run_body<Body>), "cudaFuncGetAttributes");
}

template <class Rule, class Precision>
using entry = typename table_for<Rule, Precision>::entry;

template <class Rule, class Precision>
void instantiate_steps() {
  using one = one_tensor<entry<Rule, Precision>>;
  using many = many_tensors<entry<Rule, Precision>>;
  instantiate<update_body<Rule, Precision, one, host_schedule>>();
  instantiate<update_body<Rule, Precision, many, host_schedule>>();
  instantiate<update_body<Rule, Precision, many, resident_schedule>>();
  instantiate<norm_body<typename Precision::gradient, many>>();

  // ZeRO's step after several micro-batches.
  using accumulated = typename Precision::template with_gradient<float>;
  instantiate<
      update_body<Rule, accumulated, many_tensors<entry<Rule, accumulated>>, host_schedule>>();
}

template <class... Rules>
void instantiate_rules() {
  (instantiate_steps<Rules, precision::fp32>(), ...);
  (instantiate_steps<Rules, precision::mixed_bf16>(), ...);
  (instantiate_steps<Rules, precision::mixed_fp16>(), ...);
}

/// Each rule and each storage, in the launch that ZeRO makes.
template <class Rule, class Precision>
void instantiate_lean() {
  instantiate<update_body<Rule, precision_for_states<Precision, Rule::state_count>,
                          many_tensors<entry<Rule, Precision>>, host_schedule>>();
}

/// The first of LAMB's two passes.
template <class Precision>
void instantiate_measure() {
  instantiate<
      norm_body<narrowest_measured<Precision>, one_tensor<measured_values<lamb, Precision>>>>();
}

template <class From, class... To>
void instantiate_from() {
  instantiate<norm_body<From, one_tensor<const From*>>>();
  (instantiate<elementwise_body<convert_elements<From, To>>>(), ...);
  (instantiate<elementwise_body<average_elements<From, To>>>(), ...);
}

template <class... Elements>
void instantiate_elements() {
  (instantiate_from<Elements, Elements...>(), ...);
}

}  // namespace
}  // namespace shardstep::detail

int main() {
  using namespace shardstep;
  detail::instantiate_rules<adam, adamw, lion, adagrad>();
  detail::instantiate_lean<adam, precision::split>();
  detail::instantiate_lean<adamw, precision::pure_bf16>();
  detail::instantiate_lean<adamw, precision::compact>();
  detail::instantiate_lean<adam, precision::compact::with_gradient<float>>();
  detail::instantiate_lean<adamw, precision::policy<float, float, moment_block>>();
  detail::instantiate_lean<lion, precision::compact>();
  detail::instantiate_lean<adagrad, precision::policy<fp16, fp16, bf16>>();
  detail::instantiate_lean<sgd, precision::mixed_bf16>();
  detail::instantiate_lean<momentum_sgd, precision::fp32>();
  detail::instantiate_lean<lamb, precision::mixed_bf16>();
  detail::instantiate_measure<precision::fp32>();
  detail::instantiate_measure<precision::compact>();
  detail::instantiate<
      detail::elementwise_body<detail::ema_elements<split_weights<std::int16_t>>>>();
  detail::instantiate<detail::elementwise_body<detail::sum_row_elements<bf16>>>();
  detail::instantiate_elements<float, bf16, fp16>();
  detail::instantiate<detail::decide_body>();
}
