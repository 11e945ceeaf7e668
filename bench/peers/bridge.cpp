// shardstep behind a C interface, so that one Python process can time it beside its peers.

#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <type_traits>

#include <shardstep/memory/host_memory.hpp>
#include <shardstep/steps.hpp>
#include <shardstep/training/clipping.hpp>

namespace ss = shardstep;

/// Mirrors `StepCall` in ours.py.
struct step_call {
  const char* rule;
  const char* precision;
  int threads;
  std::int64_t step;
  double lr;
  double weight_decay;
  double norm_limit;
  std::size_t size;
  /// The fp32 weights, or the remainders.
  void* weights;
  void* working;
  const void* gradient;
  void* states[2];
};

namespace {

template <class T>
std::span<T> array_of(const step_call& call, void* start) {
  const bool in_blocks = std::is_same_v<T, ss::moment_block>;
  return {static_cast<T*>(start), in_blocks ? ss::moment_block::count_for(call.size) : call.size};
}

/// A `norm_limit` of 0 leaves out the norm.
template <class Rule, class Gradient, class State, class Weights>
void take_step(const step_call& call, Weights weights) {
  const ss::cpu<> device{call.threads};
  const std::span gradient{static_cast<const Gradient*>(call.gradient), call.size};
  const double scale =
      call.norm_limit > 0 ? ss::clip_factor(ss::grad_norm(device, gradient), call.norm_limit) : 1.0;
  const auto step = [&](auto... states) {
    ss::step(device, Rule{.lr = call.lr, .weight_decay = call.weight_decay},
             {.step = call.step, .grad_scale = scale}, weights, gradient,
             array_of<State>(call, states)...);
  };
  if constexpr (Rule::state_count == 2 && !std::is_same_v<State, ss::moment_block>) {
    step(call.states[0], call.states[1]);
  } else {
    step(call.states[0]);
  }
}

/// Takes the step if the call names `Rule`.
template <class Rule>
bool try_step(const step_call& call) {
  if (call.rule != Rule::name) {
    return false;
  }
  using narrowest_state = std::conditional_t<Rule::state_count == 2, ss::moment_block, ss::bf16>;
  const auto full = array_of<float>(call, call.weights);
  const auto working = array_of<ss::bf16>(call, call.working);
  switch (ss::parse_precision(call.precision)) {
    case ss::precision_id::fp32:
      take_step<Rule, float, float>(call, full);
      break;
    case ss::precision_id::mixed_bf16:
      take_step<Rule, ss::bf16, float>(call, ss::master_weights{working, full});
      break;
    case ss::precision_id::mixed_fp16:
      take_step<Rule, ss::fp16, float>(
          call, ss::master_weights{array_of<ss::fp16>(call, call.working), full});
      break;
    case ss::precision_id::split:
      take_step<Rule, ss::bf16, float>(
          call, ss::split_weights{working, array_of<std::int16_t>(call, call.weights)});
      break;
    case ss::precision_id::pure_bf16:
      take_step<Rule, ss::bf16, ss::bf16>(call, working);
      break;
    case ss::precision_id::compact:
      take_step<Rule, ss::bf16, narrowest_state>(
          call, ss::split_weights{working, array_of<std::int8_t>(call, call.weights)});
      break;
  }
  return true;
}

}  // namespace

/// Returns null, or an error's message.
extern "C" const char* bridge_step(const step_call* call) {
  static std::string message;
  try {
    const bool known =
        try_step<ss::adamw>(*call) || try_step<ss::lion>(*call) || try_step<ss::adagrad>(*call);
    return known ? nullptr : "unknown rule";
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

/// The memory that an `ss::buffer` gets, kept until the process ends; or null.
extern "C" void* bridge_allocate(std::size_t bytes) {
  try {
    return ss::default_memory(ss::cpu<>{})->allocate(bytes, 64);
  } catch (const std::exception&) {
    return nullptr;
  }
}

/// The active ISA's name, or an error's message.
extern "C" const char* bridge_isa() {
  static std::string text;
  try {
    text = ss::name_of(ss::cpu<>{}.active_isa());
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}
