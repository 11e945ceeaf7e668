#pragma once

// A libtorch module under ZeRO, at any stage. Link shardstep::torch.

#include <concepts>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <shardstep/interop/detail/libtorch_calls.hpp>
#include <shardstep/interop/libtorch_blocks.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>

namespace shardstep {

/// Returns `work()`, during which a block has its weights, or a wrapped model its outer ones. They
/// come back for the backward pass of the tensors that it returns. Collective at stage 3. For any
/// other module it only calls `work`, so a model also runs unwrapped.
template <detail::module_pointer Module, std::invocable Work>
auto with_weights(Module&& module, Work&& work) {
  const detail::block_call call(*module);
  if constexpr (std::is_void_v<std::invoke_result_t<Work>>) {
    std::forward<Work>(work)();
  } else {
    auto result = std::forward<Work>(work)();
    call.gate(result);
    return result;
  }
}

/// `module->forward(arguments...)`, with its weights.
template <detail::module_pointer Module, class... Arguments>
auto forward(Module&& module, Arguments&&... arguments) {
  return with_weights(module,
                      [&] { return module->forward(std::forward<Arguments>(arguments)...); });
}

/// One rank's optimizer for a libtorch module, whose parameters it takes over. `Optimizer` is a
/// `sharded_optimizer` or an `any_optimizer`. The loop is the same at every stage:
///
///   loss = f(shardstep::forward(model, input));  // which calls its blocks in the same way
///   optimizer.backward(loss);
///   optimizer.step();
///
/// Checkpoints and weight files have the module's names, and its buffers too. Once this is
/// destroyed, the parameters have no values.
template <zero_optimizer Optimizer>
class sharded_module {
 public:
  /// Collective. The `arguments` are those that `Optimizer` takes after its layout. The weights
  /// start as rank 0's module has them. If this throws, the module is as it was.
  template <class... Arguments>
    requires std::constructible_from<Optimizer, layout, Arguments...>
  sharded_module(std::shared_ptr<torch::nn::Module> module, const module_options& options,
                 Arguments&&... arguments)
      : sharded_module(std::move(module), options, [&](const layout& model) {
          return Optimizer(model, std::forward<Arguments>(arguments)...);
        }) {}

  /// The same with the optimizer that `make(layout)` returns.
  template <std::invocable<const layout&> Make>
  sharded_module(std::shared_ptr<torch::nn::Module> module, const module_options& options,
                 Make make)
      : sharded_module(detail::survey_unwrapped(std::move(module), options, /*freezes=*/false),
                       options, make) {}

  sharded_module(sharded_module&&) noexcept = default;
  sharded_module& operator=(sharded_module&&) = delete;

  /// Collective. One micro-batch: the backward pass of the loss times the loss scale, through all
  /// calls since the last one. The gradients go to the optimizer, so `grad()` stays undefined.
  void backward(const at::Tensor& loss) { passes_->backward(loss); }

  /// Collective. These mean what they do in `sharded_optimizer`.
  step_report step(step_options options = {}) { return passes_->step(options); }
  void discard_gradients() { passes_->discard_gradients(); }

  /// Collective. A parameter's full-precision values, as a new fp32 tensor on the CPU.
  [[nodiscard]] at::Tensor read(std::string_view name) {
    return passes_->values().read_parameter(name);
  }

  /// The optimizer itself, for its rates, its moving average and its reports. Do not step or change
  /// weights through it between a forward pass and its backward pass: autograd would not notice.
  Optimizer* operator->() { return &optimizer_; }
  const Optimizer* operator->() const { return &optimizer_; }
  Optimizer& operator*() { return optimizer_; }
  const Optimizer& operator*() const { return optimizer_; }

  friend detail::engine& engine_of(sharded_module& module) { return engine_of(module.optimizer_); }

 private:
  template <class Make>
  sharded_module(detail::module_survey found, const module_options& options, Make& make)
      : optimizer_(make(std::as_const(found.model))),
        passes_(std::make_shared<detail::module_passes>(
            engine_of(optimizer_), std::move(found), options,
            detail::module_passes::place::of(optimizer_.device()))) {
    detail::block_table::add(passes_);
  }

  Optimizer optimizer_;
  std::shared_ptr<detail::module_passes> passes_;
};

/// One rank's share of a libtorch module with nothing to train, such as a reference policy or a
/// teacher. Call the module through `forward`, in the same order on every rank. `load_weights` and
/// `export_weights` take this. Once it is destroyed, the parameters have no values.
class frozen_module {
 public:
  /// Collective. Takes over all parameters, which get this `dtype` and no longer require a
  /// gradient. The rest is as for `frozen_model` and `sharded_module`.
  template <compute_device Device = cpu<>>
  frozen_module(std::shared_ptr<torch::nn::Module> module, const module_options& division,
                at::ScalarType dtype, zero_stage stage, communicator_ref ranks,
                const zero_options& options = {}, const Device& device = {}) {
    detail::module_survey found =
        detail::survey_unwrapped(std::move(module), division, /*freezes=*/true);
    engine_ =
        detail::engine::create_frozen(found.model, detail::format_of_dtype(dtype), stage, ranks,
                                      options, detail::zero_backend<Device>::ops(device));
    passes_ = std::make_shared<detail::module_passes>(*engine_, std::move(found), division,
                                                      detail::module_passes::place::of(device));
    detail::block_table::add(passes_);
  }

  frozen_module(frozen_module&&) noexcept = default;
  frozen_module& operator=(frozen_module&&) = delete;

  /// Collective. A parameter's values, as a new fp32 tensor on the CPU.
  [[nodiscard]] at::Tensor read(std::string_view name) {
    return passes_->values().read_parameter(name);
  }

  /// What this rank holds.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }

  friend detail::engine& engine_of(frozen_module& module) { return *module.engine_; }

 private:
  std::unique_ptr<detail::engine> engine_;
  std::shared_ptr<detail::module_passes> passes_;
};

}  // namespace shardstep
