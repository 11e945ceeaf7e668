#pragma once

// The one place where the C API's untyped arrays get their types, and so all that is compiled again
// for each device, rule and precision.

#include <array>
#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/muon/step.hpp>
#include <shardstep/steps.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>

#include "handles.hpp"

namespace shardstep::detail::c {

inline void require_null(std::string_view name, const void* array) {
  if (array != nullptr) {
    fail(name, " is set, but this rule and precision have no such array; check them, or pass NULL");
  }
}

template <class Precision>
auto weights_in(const shardstep_arrays& arrays) {
  using access = weight_access<typename Precision::weights>;
  using extra = typename access::extra_type;
  const auto working =
      array_of<typename Precision::working>("arrays.weights", arrays.weights, arrays.size);
  if constexpr (std::is_void_v<extra>) {
    require_null("arrays.master", arrays.master);
    return working;
  } else {
    return typename access::argument{working,
                                     array_of<extra>("arrays.master", arrays.master, arrays.size)};
  }
}

template <class Precision>
auto gradient_in(const shardstep_arrays& arrays, std::size_t size) {
  return array_of<const typename Precision::gradient>("arrays.gradient", arrays.gradient, size);
}

/// Calls `use(states...)` with as many spans as a rule with `Count` states takes.
template <class Precision, std::size_t Count, class Use>
void with_states(const shardstep_arrays& arrays, Use use) {
  using state = storage_for_states<typename Precision::state, Count>;
  constexpr std::array names{"arrays.states[0]", "arrays.states[1]"};
  const std::size_t size =
      std::same_as<state, moment_block> ? moment_block::count_for(arrays.size) : arrays.size;
  for (std::size_t k = state_arrays<state, Count>; k < names.size(); ++k) {
    require_null(names[k], arrays.states[k]);
  }
  [&]<std::size_t... K>(std::index_sequence<K...> /*arrays*/) {
    use(array_of<state>(names[K], arrays.states[K], size)...);
  }(std::make_index_sequence<state_arrays<state, Count>>{});
}

[[noreturn]] inline void fail_for_want_of(std::string_view rule) {
  fail<resource_error>("the C API was built without ", rule,
                       " for this device; add it to SHARDSTEP_C_RULES",
                       rule == muon::name ? ", and for a GPU turn on SHARDSTEP_MUON_CUDA" : "");
}

template <class T, class Variant>
inline constexpr bool is_among = false;
template <class T, class... Alternatives>
inline constexpr bool is_among<T, std::variant<Alternatives...>> =
    (std::same_as<T, Alternatives> || ...);

/// These give a rule or a precision as a variant of only those that are `Built`.
template <class Built>
Built narrowed(const builtin_rule& any) {
  const auto narrow = []<class Rule>(const Rule& rule) -> Built {
    if constexpr (is_among<Rule, Built>) {
      return rule;
    } else {
      fail_for_want_of(Rule::name);
    }
  };
  return std::visit(narrow, any);
}

template <class Built>
Built narrowed(precision_id id) {
  const auto narrow = [&]<class Precision>(Precision policy) -> Built {
    if constexpr (is_among<Precision, Built>) {
      return policy;
    } else {
      fail<resource_error>("the C API was built without the precision ", name_of(id),
                           "; add it to SHARDSTEP_C_PRECISIONS");
    }
  };
  return std::visit(narrow, policy_of(id));
}

template <class Device, class Precisions>
class typed_scratch final : public shardstep_muon_scratch {
 public:
  typed_scratch(const Device& device, const std::vector<tensor_shape>& shapes)
      : device_(device), scratch_(device, shapes) {}

  void step(const muon& rule, const step_call& call, const tensor_spec& tensor) override {
    const auto in = [&]<class Precision>(Precision /*policy*/) {
      with_states<Precision, muon::state_count>(call.arrays, [&](auto momentum) {
        shardstep::step(device_, rule, call.context, weights_in<Precision>(call.arrays),
                        gradient_in<Precision>(call.arrays, call.arrays.size), momentum, scratch_,
                        tensor.shape, tensor.matrix);
      });
    };
    std::visit(in, narrowed<Precisions>(call.precision));
  }

 private:
  Device device_;
  muon_scratch<Device> scratch_;
};

/// A device that has the kernels of these variants' rules and precisions.
template <class Device, class Rules, class Precisions>
class typed_device final : public shardstep_device {
 public:
  explicit typed_device(const Device& device) : device_(device) {}

  void step(const builtin_rule& any, const step_call& call) const override {
    const auto with = [&]<class Rule, class Precision>(const Rule& rule, Precision /*policy*/) {
      if constexpr (is_matrix_rule<Rule>) {
        fail("muon needs the shape of its matrix; call shardstep_step_muon");
      } else {
        with_states<Precision, Rule::state_count>(call.arrays, [&](auto... states) {
          shardstep::step(device_, rule, call.context, weights_in<Precision>(call.arrays),
                          gradient_in<Precision>(call.arrays, call.arrays.size), states...);
        });
      }
    };
    std::visit(with, narrowed<Rules>(any), narrowed<Precisions>(call.precision));
  }

  void step_rows(const any_kind& any, const step_call& call, std::span<const std::int64_t> rows,
                 std::size_t width) const override {
    const auto with = [&]<class Rule>(const Rule& rule) {
      if constexpr (!sparse_rule<Rule>) {
        fail(Rule::name, " moves every row; step listed rows with sparse_adam, adagrad or sgd");
      } else if constexpr (!is_among<row_rule_of<Rule>, Rules>) {
        fail_for_want_of(row_rule_of<Rule>::name);
      } else {
        step_rows_with(rule, call, rows, width);
      }
    };
    std::visit(with, any);
  }

  [[nodiscard]] double grad_norm(format type, const void* gradient,
                                 std::size_t size) const override {
    return with_element(type, [&]<class T>(T /*element*/) {
      return shardstep::grad_norm(device_, array_of<const T>("the gradient", gradient, size));
    });
  }

  void convert(format from_type, const void* from, format to_type, void* to,
               std::size_t size) const override {
    with_element(from_type, [&]<class From>(From /*element*/) {
      with_element(to_type, [&]<class To>(To /*element*/) {
        shardstep::convert(device_, array_of<const From>("the source", from, size),
                           array_of<To>("the destination", to, size));
      });
    });
  }

  [[nodiscard]] std::unique_ptr<shardstep_muon_scratch> make_muon_scratch(
      [[maybe_unused]] const std::vector<tensor_shape>& shapes) const override {
    if constexpr (is_among<muon, Rules>) {
      return std::make_unique<typed_scratch<Device, Precisions>>(device_, shapes);
    } else {
      fail_for_want_of(muon::name);
    }
  }

  [[nodiscard]] device_engine make_engine(engine_call call, communicator_ref ranks) const override {
    const auto in = [&]<class Precision>(Precision /*policy*/) {
      rule_set rules;
      for (const builtin_rule& group : call.groups) {
        std::visit([&](const auto& rule) { add_rule<Precision>(rules, rule, call.model, device_); },
                   narrowed<Rules>(group));
      }
      const engine_setup setup =
          setup_of<Precision>(ranks, call.options, device_, rules[0].bytes.state_count);
      return engine::create(std::move(rules), std::move(call.model), call.stage, setup);
    };
    return {std::visit(in, narrowed<Precisions>(call.precision)), set_rule};
  }

 private:
  static void set_rule(rule_ops& held, const builtin_rule& any) {
    const auto set = [&]<class Rule>(const Rule& rule) {
      if (held.name != Rule::name) {
        fail("that group's rule is ", held.name, "; create another optimizer to change it");
      }
      static_cast<typed_rule<Rule, Device>&>(held).set(rule);
    };
    std::visit(set, narrowed<Rules>(any));
  }

  template <class Rule>
  void step_rows_with(const Rule& rule, const step_call& call, std::span<const std::int64_t> rows,
                      std::size_t width) const {
    const std::size_t values = tensor_shape{rows.size(), width}.size();
    const auto in = [&]<class Precision>(Precision /*policy*/) {
      const sparse_gradient gradient{rows, gradient_in<Precision>(call.arrays, values), width};
      with_states<Precision, Rule::state_count>(call.arrays, [&](auto... states) {
        shardstep::step(device_, rule, call.context, weights_in<Precision>(call.arrays), gradient,
                        states...);
      });
    };
    std::visit(in, narrowed<Precisions>(call.precision));
  }

  Device device_;
};

}  // namespace shardstep::detail::c
