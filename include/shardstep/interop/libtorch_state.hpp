#pragma once

// What a `torch_optimizer` keeps for each group and each parameter, and its form in an archive.

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <shardstep/core/error.hpp>
#include <shardstep/core/text.hpp>
#include <shardstep/interop/detail/libtorch_arrays.hpp>
#include <shardstep/rules/detail/own_fields.hpp>

namespace shardstep {

/// A rule as the options of a libtorch parameter group.
template <update_rule Rule>
struct torch_options final : torch::optim::OptimizerOptions {
  Rule rule;
  /// The rate before any scheduler changed it. A load warns if the saved run's was another.
  double initial_lr;

  explicit torch_options(const Rule& initial = {}) : rule(initial), initial_lr(initial.lr) {}

  [[nodiscard]] double get_lr() const override { return rule.lr; }
  void set_lr(double lr) override { rule.lr = lr; }

  [[nodiscard]] std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<torch_options>(*this);
  }
};

namespace detail {

/// One parameter's states and step count. Counts can differ among parameters, because one without
/// a gradient is not stepped.
template <std::size_t StateCount>
struct torch_state final : torch::optim::OptimizerParamState {
  std::int64_t step = 0;
  std::array<at::Tensor, StateCount> tensors;
  /// The weights in fp32, if the parameter has 16 bits.
  at::Tensor master;

  /// Before a step. The caller may have changed the parameter's order, type or values since the
  /// last one. A weight that is no longer its master's rounding replaces that master.
  void follow(const at::Tensor& parameter, at::MemoryFormat order) {
    for (at::Tensor& tensor : tensors) {
      tensor = tensor.contiguous(order);
    }
    if (parameter.scalar_type() == at::kFloat) {
      master.reset();
    } else if (!master.defined()) {
      master = parameter.to(at::kFloat).contiguous(order);
    } else if (published_ != stamp_of(parameter)) {
      const at::Tensor is_unchanged = master.to(parameter.scalar_type()) == parameter;
      master = master.where(is_unchanged, parameter.to(at::kFloat)).contiguous(order);
    }
  }

  /// After a step. The parameter's new version makes autograd refuse a backward pass that saved the
  /// old weights.
  void publish(const at::Tensor& parameter) {
    if (master.defined()) {
      parameter.copy_(master);
      published_ = stamp_of(parameter);
    } else {
      parameter.unsafeGetTensorImpl()->bump_version();
    }
  }

  [[nodiscard]] std::unique_ptr<OptimizerParamState> clone() const override {
    return std::make_unique<torch_state>(*this);
  }

 private:
  /// A change in place gives a tensor a new version, and `set_data` gives it another storage. A
  /// weak reference keeps a later storage from getting the same address.
  using stamp = std::pair<std::int64_t, std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>>>;
  static stamp stamp_of(const at::Tensor& parameter) {
    return {parameter._version(), parameter.storage().getWeakStorageImpl()};
  }

  stamp published_;
};

inline c10::IValue read_entry(torch::serialize::InputArchive& archive, const std::string& key,
                              bool (c10::IValue::*has_type)() const) {
  c10::IValue value;
  if (!archive.try_read(key, value) || !(value.*has_type)()) {
    fail<damaged_file_error>("the archive has no valid '", key,
                             "'; load one that a shardstep::torch_optimizer saved");
  }
  return value;
}

inline void require_count(torch::serialize::InputArchive& archive, const std::string& key,
                          std::size_t count) {
  const std::int64_t saved = read_entry(archive, key, &c10::IValue::isInt).toInt();
  if (saved != static_cast<std::int64_t>(count)) {
    fail("the archive has ", key, " = ", saved, ", but this optimizer has ", count,
         "; give it the groups and parameters of the one that saved");
  }
}

template <update_rule Rule>
void write_options(torch::serialize::OutputArchive& archive, const std::string& prefix,
                   const torch_options<Rule>& options) {
  for_each_hyperparameter(options.rule, [&](std::string_view name, double value) {
    archive.write(concat(prefix, name), c10::IValue{value});
  });
  archive.write(prefix + "initial_lr", c10::IValue{options.initial_lr});
  for (const auto& [name, text] : own_fields(options.rule)) {
    archive.write(prefix + name, c10::IValue{text});
  }
}

/// The rule of `options`, with the archive's values for the standard hyperparameters. Adds a
/// warning for each difference that the archive shows, apart from a rate that a scheduler has set.
template <update_rule Rule>
Rule read_rule(torch::serialize::InputArchive& archive, const std::string& prefix,
               const torch_options<Rule>& options, std::vector<std::string>& warnings) {
  const auto compare = [&](std::string_view name, const std::string& then, const std::string& now,
                           const std::string& kept) {
    if (then != now) {
      warnings.push_back(concat("shardstep: the archive has ", prefix, name, " = ", then,
                                ", and this optimizer has ", now, "; going on with ", kept));
    }
  };
  Rule rule = options.rule;
  for_each_hyperparameter(rule, [&]<class Field>(std::string_view name, Field& field) {
    const auto saved = static_cast<Field>(
        read_entry(archive, concat(prefix, name), &c10::IValue::isDouble).toDouble());
    if (name != "lr") {
      compare(name, concat(saved), concat(field), concat(std::is_const_v<Field> ? field : saved));
    }
    if constexpr (!std::is_const_v<Field>) {
      field = saved;
    }
  });
  check_rule(rule);
  // The archives of the first releases have neither of these.
  if (c10::IValue saved; archive.try_read(prefix + "initial_lr", saved) && saved.isDouble()) {
    compare("initial_lr", concat(saved.toDouble()), concat(options.initial_lr),
            concat("the saved rate of ", rule.lr));
  }
  for (const auto& [name, text] : own_fields(rule)) {
    if (c10::IValue saved; archive.try_read(prefix + name, saved) && saved.isString()) {
      compare(name, saved.toStringRef(), text, text);
    }
  }
  return rule;
}

/// `state` is null for a parameter that was never stepped.
template <std::size_t StateCount>
void write_state(torch::serialize::OutputArchive& archive, const std::string& prefix,
                 const torch_state<StateCount>* state) {
  const std::int64_t step = state != nullptr ? state->step : 0;
  archive.write(prefix + "step", c10::IValue{step});
  for (std::size_t k = 0; step > 0 && k != StateCount; ++k) {
    archive.write(concat(prefix, "state", k), c10::IValue{state->tensors[k]});
  }
  if (step > 0 && state->master.defined()) {
    archive.write(prefix + "master", c10::IValue{state->master});
  }
}

/// A copy, because the archive keeps its own and may be loaded again.
inline at::Tensor read_floats(torch::serialize::InputArchive& archive, const std::string& key,
                              const at::Tensor& parameter) {
  const at::Tensor saved = read_entry(archive, key, &c10::IValue::isTensor).toTensor();
  if (saved.sizes() != parameter.sizes()) {
    fail("the archive's ", key, " has the shape ", shape_text(saved), ", but its parameter has ",
         shape_text(parameter), "; list the parameters as they were when it was saved");
  }
  return at::empty(saved.sizes(), at::kFloat).copy_(saved.detach());
}

template <std::size_t StateCount>
std::unique_ptr<torch_state<StateCount>> read_state(torch::serialize::InputArchive& archive,
                                                    const std::string& prefix,
                                                    const at::Tensor& parameter) {
  const std::int64_t step = read_entry(archive, prefix + "step", &c10::IValue::isInt).toInt();
  if (step == 0) {
    return nullptr;
  }
  if (step < 0 || step == std::numeric_limits<std::int64_t>::max()) {
    fail<damaged_file_error>("the archive has ", prefix, "step = ", step, "; load another copy");
  }
  auto state = std::make_unique<torch_state<StateCount>>();
  state->step = step;
  for (std::size_t k = 0; k != StateCount; ++k) {
    state->tensors[k] = read_floats(archive, concat(prefix, "state", k), parameter);
  }
  if (c10::IValue saved; archive.try_read(prefix + "master", saved)) {
    state->master = read_floats(archive, prefix + "master", parameter);
  }
  return state;
}

}  // namespace detail
}  // namespace shardstep
