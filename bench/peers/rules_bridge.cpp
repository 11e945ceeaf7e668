// SGD, LAMB, sparse Adagrad and their memory floors, for compare_rules.py. All arrays are fp32.

#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/steps.hpp>

#include "../floor.hpp"

namespace ss = shardstep;

/// Mirrors `RuleCall` in compare_rules.py.
struct rule_call {
  const char* rule;
  int threads;
  std::int64_t step;
  double lr;
  double weight_decay;
  std::size_t size;
  /// The size of each tensor of a dense step, or of each row of a sparse one.
  std::size_t width;
  const float* gradient;
  /// The weights, then the states. Those that the rule does not have are null.
  float* updated[3];
  const std::int64_t* rows;
  std::size_t row_count;
};

namespace {

template <class Rule, class... States>
void step_list(const rule_call& call, States*... states) {
  ss::tensor_list<Rule> tensors;
  for (std::size_t i = 0; i < call.size; i += call.width) {
    tensors.add(std::span{call.updated[0] + i, call.width},
                std::span{call.gradient + i, call.width}, std::span{states + i, call.width}...);
  }
  ss::step(ss::cpu<>{call.threads}, Rule{.lr = call.lr, .weight_decay = call.weight_decay},
           {.step = call.step}, tensors);
}

void take_step(const rule_call& call) {
  const std::string_view rule = call.rule;
  if (rule == "sgd") {
    step_list<ss::sgd>(call);
  } else if (rule == "momentum_sgd") {
    step_list<ss::momentum_sgd>(call, call.updated[1]);
  } else if (rule == "lamb") {
    step_list<ss::lamb>(call, call.updated[1], call.updated[2]);
  } else {
    const ss::sparse_gradient gradient{std::span{call.rows, call.row_count},
                                       std::span{call.gradient, call.row_count * call.width},
                                       call.width};
    ss::step(ss::cpu<>{call.threads}, ss::adagrad{.lr = call.lr}, {.step = call.step},
             std::span{call.updated[0], call.size}, gradient,
             std::span{call.updated[1], call.size});
  }
}

/// The passes that `bridge_choose_floor` found fastest.
std::vector<bench::contender> floor_passes;

}  // namespace

/// Returns null, or an error's message.
extern "C" const char* bridge_rule_step(const rule_call* call) {
  static std::string message;
  try {
    take_step(*call);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

/// Races plain loops that move a dense step's bytes. For LAMB they first read every array.
extern "C" void bridge_choose_floor(const rule_call* call) {
  bench::raw_arrays arrays{.gradient = reinterpret_cast<const std::byte*>(call->gradient)};
  for (std::size_t k = 0; k < 3; ++k) {
    arrays.updated[k] = reinterpret_cast<std::byte*>(call->updated[k]);
  }
  floor_passes.clear();
  if (call->rule == ss::lamb::name) {
    for (const std::byte* array : std::initializer_list<const std::byte*>{
             arrays.gradient, arrays.updated[0], arrays.updated[1], arrays.updated[2]}) {
      floor_passes.push_back(bench::fastest_read(array, 2 * call->size, call->threads));
    }
  }
  floor_passes.push_back(bench::fastest_floors(arrays, call->size, call->threads, false)[0]);
}

extern "C" void bridge_run_floor() {
  for (const bench::contender& pass : floor_passes) {
    pass.run();
  }
}
