#pragma once

// The fused steps as a libtorch optimizer. Link shardstep::torch.

#include <compare>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_set>
#include <utility>
#include <variant>
#include <vector>

#include <ATen/Parallel.h>

#include <shardstep/interop/detail/libtorch_arrays.hpp>
#include <shardstep/interop/libtorch_state.hpp>
#include <shardstep/steps.hpp>

namespace shardstep {

/// A torch::optim::Optimizer for any rule, on contiguous or channels-last parameters in host
/// memory. A bf16 or fp16 parameter gets an fp32 master copy. A group's options are a
/// `torch_options<Rule>`. A `step` or `load` that throws has changed nothing.
template <update_rule Rule, detail::isa_policy Isa = isa::automatic>
class torch_optimizer final : public torch::optim::Optimizer {
 public:
  /// `rule` serves the groups that have no options. With 0 threads, `device` takes libtorch's
  /// count.
  explicit torch_optimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                           const Rule& rule = {}, const cpu<Isa>& device = {})
      : Optimizer(groups, std::make_unique<torch_options<Rule>>(rule)), device_(device) {
    detail::check_rule(rule);
    for (std::size_t g = 0; g < groups.size(); ++g) {
      restore_options(param_groups_[g], groups[g]);
    }
    check_groups();
  }

  explicit torch_optimizer(std::vector<at::Tensor> parameters, const Rule& rule = {},
                           const cpu<Isa>& device = {})
      : torch_optimizer({torch::optim::OptimizerParamGroup(std::move(parameters))}, rule, device) {}

  /// Call this rather than the base class's function, which is not virtual and drops the options.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    Optimizer::add_param_group(group);
    try {
      restore_options(param_groups_.back(), group);
      check_groups();
    } catch (...) {
      param_groups_.pop_back();
      throw;
    }
  }

  /// Adds a group whose rule is this optimizer's own, after `change(rule)`. Options that are made
  /// from a new `Rule` would have the defaults of that type instead, rate and all.
  template <std::invocable<Rule&> Change>
  void add_param_group(std::vector<at::Tensor> parameters, Change change) {
    Rule rule = dynamic_cast<const torch_options<Rule>&>(defaults()).rule;
    change(rule);
    add_param_group({std::move(parameters), std::make_unique<torch_options<Rule>>(rule)});
  }

  /// Calls `closure`, if there is one, and returns its loss. Then updates each parameter that has a
  /// gradient.
  at::Tensor step(LossClosure closure = nullptr) override {
    at::Tensor loss;
    if (closure) {
      const at::AutoGradMode recording(true);
      loss = closure();
    }
    check_groups();
    cpu<Isa> device = device_;
    device.threads = device.threads != 0 ? device.threads : at::get_num_threads();

    const at::NoGradGuard no_grad;
    // Lists are built anew, since backward() after zero_grad() puts the gradients elsewhere.
    for (const auto& [key, batch] : make_batches()) {
      const Rule& rule = options_of(*this, key.group).rule;
      const step_context context{.step = key.step};
      std::visit([&](const auto& list) { shardstep::step(device, rule, context, list); },
                 batch.tensors);
      for (const member& each : batch.members) {
        each.state->step = key.step;
        each.state->publish(each.parameter);
      }
    }
    return loss;
  }

  /// Writes each group's standard hyperparameters, and each parameter's step count, states and
  /// master.
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("rule", c10::IValue{std::string{Rule::name}});
    archive.write("groups", c10::IValue{static_cast<std::int64_t>(param_groups_.size())});
    for (std::size_t g = 0; g < param_groups_.size(); ++g) {
      const std::string prefix = detail::concat("group", g, "/");
      const std::vector<at::Tensor>& listed = param_groups_[g].params();
      detail::write_options(archive, prefix, options_of(*this, g));
      archive.write(prefix + "parameters", c10::IValue{static_cast<std::int64_t>(listed.size())});
      for (std::size_t p = 0; p < listed.size(); ++p) {
        detail::write_state(archive, detail::concat(prefix, p, "/"), find_state(listed[p]));
      }
    }
  }

  /// Parameters are matched by position, as in libtorch's own optimizers. Settings that are not the
  /// saved ones are reported on standard error.
  void load(torch::serialize::InputArchive& archive) override {
    const c10::IValue name = detail::read_entry(archive, "rule", &c10::IValue::isString);
    if (name.toStringRef() != Rule::name) {
      detail::fail("the archive is of ", name.toStringRef(), ", but this optimizer is ", Rule::name,
                   "; use the rule that saved it");
    }
    detail::require_count(archive, "groups", param_groups_.size());
    std::vector<Rule> rules;
    std::vector<std::string> warnings;
    decltype(state_) states;
    for (std::size_t g = 0; g < param_groups_.size(); ++g) {
      const std::string prefix = detail::concat("group", g, "/");
      const std::vector<at::Tensor>& listed = param_groups_[g].params();
      rules.push_back(detail::read_rule(archive, prefix, options_of(*this, g), warnings));
      detail::require_count(archive, prefix + "parameters", listed.size());
      for (std::size_t p = 0; p < listed.size(); ++p) {
        if (auto state = detail::read_state<Rule::state_count>(
                archive, detail::concat(prefix, p, "/"), listed[p])) {
          states.emplace(listed[p].unsafeGetTensorImpl(), std::move(state));
        }
      }
    }
    state_.swap(states);
    for (std::size_t g = 0; g < rules.size(); ++g) {
      options_of(*this, g).rule = rules[g];
    }
    for (const std::string& warning : warnings) {
      detail::print_line(warning);
    }
  }

 private:
  using state_type = detail::torch_state<Rule::state_count>;

  /// A step updates fp32 weights, which may be masters, from gradients of any type. The kernels of
  /// the precision `fp32` cover all three, so a caller need compile no others.
  template <class Gradient>
  using list_from = tensor_list<Rule, precision::fp32::with_gradient<Gradient>>;

  /// What the parameters of one batch have in common.
  struct batch_key {
    std::size_t group;
    std::int64_t step;
    at::ScalarType gradient_type;

    friend auto operator<=>(const batch_key&, const batch_key&) = default;
  };
  struct member {
    at::Tensor parameter;
    /// In the parameter's order, and so a copy if the caller's is in another.
    at::Tensor gradient;
    state_type* state;
  };
  struct step_batch {
    std::variant<list_from<float>, list_from<bf16>, list_from<fp16>> tensors;
    std::vector<member> members;
  };
  using step_batches = std::map<batch_key, step_batch>;

  /// libtorch silently puts the defaults in place of options that are not of its own optimizers.
  static void restore_options(torch::optim::OptimizerParamGroup& added,
                              const torch::optim::OptimizerParamGroup& given) {
    if (given.has_options()) {
      added.set_options(given.options().clone());
    }
  }

  template <class Self>
  static auto& options_of(Self& self, std::size_t group) {
    using options =
        std::conditional_t<std::is_const_v<Self>, const torch_options<Rule>, torch_options<Rule>>;
    auto* found = dynamic_cast<options*>(&self.param_groups_[group].options());
    if (found == nullptr) {
      detail::fail("group ", group,
                   " has the options of another optimizer; give it a torch_options<", Rule::name,
                   ">, or none");
    }
    return *found;
  }

  static std::string name_of(std::size_t group, std::size_t position) {
    return detail::concat("parameter ", position, " of group ", group);
  }

  /// Runs at every step, because the caller can change groups, options and tensors at any time.
  void check_groups() const {
    std::unordered_set<const void*> seen;
    for (std::size_t g = 0; g < param_groups_.size(); ++g) {
      detail::check_rule(options_of(*this, g).rule);
      const std::vector<at::Tensor>& listed = param_groups_[g].params();
      for (std::size_t p = 0; p < listed.size(); ++p) {
        detail::check_tensor(listed[p], [&] { return name_of(g, p); });
        if (!seen.insert(listed[p].unsafeGetTensorImpl()).second) {
          detail::fail(name_of(g, p), " was listed before; list a tied parameter once");
        }
      }
    }
  }

  step_batches make_batches() {
    step_batches batches;
    for (std::size_t g = 0; g < param_groups_.size(); ++g) {
      const std::vector<at::Tensor>& listed = param_groups_[g].params();
      for (std::size_t p = 0; p < listed.size(); ++p) {
        const at::Tensor& gradient = listed[p].grad();
        if (!gradient.defined()) {
          continue;
        }
        const at::MemoryFormat order =
            detail::check_tensor(listed[p], [&] { return name_of(g, p); });
        detail::check_tensor(gradient, [&] { return "the gradient of " + name_of(g, p); });
        state_type& state = state_of(listed[p]);
        state.follow(listed[p], order);
        step_batch& batch = batches[{g, state.step + 1, gradient.scalar_type()}];
        const member added{listed[p], gradient.contiguous(order), &state};
        if (gradient.scalar_type() == at::kFloat) {
          add<float>(batch, added);
        } else if (gradient.scalar_type() == at::kBFloat16) {
          add<bf16>(batch, added);
        } else {
          add<fp16>(batch, added);
        }
      }
    }
    return batches;
  }

  template <class Gradient>
  static void add(step_batch& batch, const member& added) {
    if (batch.members.empty()) {
      batch.tensors.template emplace<list_from<Gradient>>();
    }
    const at::Tensor& master = added.state->master;
    std::apply(
        [&](const auto&... states) {
          std::get<list_from<Gradient>>(batch.tensors)
              .add(detail::elements_of(master.defined() ? master : added.parameter),
                   detail::elements_of<const Gradient>(added.gradient),
                   detail::elements_of(states)...);
        },
        added.state->tensors);
    batch.members.push_back(added);
  }

  [[nodiscard]] state_type* find_state(const at::Tensor& parameter) const {
    const auto found = state_.find(parameter.unsafeGetTensorImpl());
    return found == state_.end() ? nullptr : &dynamic_cast<state_type&>(*found->second);
  }

  state_type& state_of(const at::Tensor& parameter) {
    if (find_state(parameter) == nullptr) {
      auto state = std::make_unique<state_type>();
      for (at::Tensor& tensor : state->tensors) {
        tensor = at::zeros(parameter.sizes(), at::kFloat);
      }
      state_.emplace(parameter.unsafeGetTensorImpl(), std::move(state));
    }
    return *find_state(parameter);
  }

  cpu<Isa> device_;
};

}  // namespace shardstep
