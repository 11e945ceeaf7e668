#pragma once

// How a libtorch module is divided for ZeRO, and how it is built without its weights.

#include <functional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include <shardstep/interop/detail/libtorch_storage.hpp>
#include <shardstep/zero/tensor_spec.hpp>

namespace shardstep {

/// Names are those of `named_modules()` and `named_parameters()`, and a `*` stands for any one part
/// between dots. Each parameter must lie in exactly one block, or else in `outer`.
struct module_options {
  /// Submodules whose weights are gathered only for their own calls, in the order of the forward
  /// pass. "layers.*" makes a block of each layer.
  std::vector<std::string> blocks{};
  /// Submodules and parameters that are gathered for the whole of a pass, such as tied embeddings.
  std::vector<std::string> outer{};
  /// Is called for each parameter, and may set its group, its factors, its matrix form and
  /// `keep_fp32`. It is frozen unless it requires a gradient.
  std::function<void(tensor_spec&)> describe{};
  /// Fills in a parameter that `without_weights` has emptied, given as zeros in fp32 on the CPU.
  /// Every rank calls it for each of them in turn, and keeps only its own slice.
  std::function<void(const std::string& name, at::Tensor& values)> initialize{};
  /// Buffers that stay out of checkpoints and weight files, such as masks and rotary tables.
  std::vector<std::string> unsaved_buffers{};
};

/// Frees a module's parameters but keeps their shapes, and returns the module. A constructor that
/// does this to each block as it makes it never holds more than one. They get their values from
/// `module_options::initialize`, or from a file.
template <detail::module_pointer Module>
Module without_weights(Module module) {
  for (const auto& parameter : module->named_parameters()) {
    detail::drop_values(parameter.value(), parameter.key());
  }
  return module;
}

}  // namespace shardstep
