#pragma once

// How a call of a module finds the optimizer that has its weights. libtorch's modules have no
// hooks, and no place for an owner, so a table maps one to the other.

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include <shardstep/interop/detail/libtorch_passes.hpp>

namespace shardstep::detail {

/// Ranks may be threads, which share this table.
class block_table {
 public:
  using key = std::variant<const torch::nn::Module*, const c10::TensorImpl*>;
  struct entry {
    std::weak_ptr<module_passes> owner;
    unit_id unit{};
  };

  /// Its owner is null unless this is a wrapped model, or one of its blocks or parameters.
  [[nodiscard]] static entry find(key part) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(part);
    return found == entries_.end() ? entry{} : found->second;
  }

  static void add(const std::shared_ptr<module_passes>& owner) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [](const auto& each) { return each.second.owner.expired(); });
    std::size_t unit = 0;
    for (const torch::nn::Module* module : owner->module().modules) {
      entries_[module] = {owner, unit_id{unit++}};
    }
    for (const at::Tensor& parameter : owner->module().root->parameters()) {
      entries_[parameter.unsafeGetTensorImpl()] = {owner};
    }
  }

  static void require_unwrapped(const module_survey& module) {
    for (const auto& each : module.root->named_modules("model")) {
      if (!find(each.value().get()).owner.expired()) {
        fail("'", each.key(), "' is in a sharded_module already; a module can be in only one");
      }
    }
    for (const auto& each : module.root->named_parameters()) {
      if (!find(each.value().unsafeGetTensorImpl()).owner.expired()) {
        fail("the parameter '", each.key(), "' is in a sharded_module already; ",
             "wrap one module that has both of the models which share it");
      }
    }
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<key, entry> entries_;
};

inline module_survey survey_unwrapped(std::shared_ptr<torch::nn::Module> module,
                                      const module_options& options, bool freezes) {
  module_survey found = module_surveyor(std::move(module), options, freezes).found;
  block_table::require_unwrapped(found);
  return found;
}

/// Holds a module's weights for as long as it lasts.
class block_call {
 public:
  explicit block_call(const torch::nn::Module& module) {
    const block_table::entry found = block_table::find(&module);
    if (auto owner = found.owner.lock(); owner && owner->enter(found.unit)) {
      owner_ = std::move(owner);
      unit_ = found.unit;
    }
  }

  block_call(const block_call&) = delete;
  block_call& operator=(const block_call&) = delete;
  ~block_call() {
    if (owner_) {
      owner_->leave(unit_);
    }
  }

  /// Puts a gate on each tensor in a result.
  template <class Result>
  void gate(Result& result) const {
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      result = owner_ ? owner_->gate(result) : result;
    } else if constexpr (requires { result.has_value(); }) {
      if (result.has_value()) {
        gate(*result);
      }
    } else if constexpr (std::ranges::range<Result>) {
      for (auto& each : result) {
        gate(each);
      }
    } else if constexpr (requires { std::tuple_size<Result>{}; }) {
      std::apply([&](auto&... each) { (gate(each), ...); }, result);
    } else {
      static_assert(std::is_scalar_v<Result>,
                    "shardstep: a call must return tensors or numbers, alone or in tuples, pairs, "
                    "vectors and optionals");
    }
  }

 private:
  std::shared_ptr<module_passes> owner_;
  unit_id unit_{};
};

}  // namespace shardstep::detail
