#pragma once

// Finds a module's blocks, parameters and buffers, and describes them as a layout. It changes
// nothing in the module.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/interop/libtorch_blocks.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

/// The outer parameters are the first unit, and the blocks follow. The saved buffers, if there are
/// any, are frozen tensors in a last unit.
inline constexpr unit_id outer_unit{0};

struct module_survey {
  std::shared_ptr<torch::nn::Module> root;
  layout model;
  /// By unit, from the root on.
  std::vector<const torch::nn::Module*> modules;
  /// By tensor: the parameters, and then the buffers.
  std::vector<at::Tensor> tensors;

  [[nodiscard]] unit_id buffers_unit() const { return unit_id{modules.size()}; }
  [[nodiscard]] bool is_buffer(tensor_id tensor) const {
    return model.unit_of(tensor) == buffers_unit();
  }
};

/// Takes the first part off a dotted name.
inline std::string_view take_part(std::string_view& name) {
  const std::string_view part = name.substr(0, name.find('.'));
  name.remove_prefix(std::min(name.size(), part.size() + 1));
  return part;
}

/// What is left of a name that starts with `pattern`.
inline std::optional<std::string_view> rest_after(std::string_view pattern, std::string_view name) {
  while (!pattern.empty()) {
    const std::string_view wanted = take_part(pattern);
    const std::string_view part = take_part(name);
    if (part.empty() || (wanted != "*" && wanted != part)) {
      return std::nullopt;
    }
  }
  return name;
}

using named_tensors = torch::OrderedDict<std::string, at::Tensor>;

/// The names that the `patterns` of one of the options cover.
inline std::set<std::string> covered(const named_tensors& tensors,
                                     const std::vector<std::string>& patterns, const char* field,
                                     const char* kind) {
  std::set<std::string> names;
  for (const std::string& pattern : patterns) {
    bool is_found = false;
    for (const auto& tensor : tensors) {
      if (rest_after(pattern, tensor.key())) {
        names.insert(tensor.key());
        is_found = true;
      }
    }
    if (!is_found) {
      fail("'", pattern, "' in ", field, " covers no ", kind, "; use the names of named_", kind,
           "s()");
    }
  }
  return names;
}

inline tensor_spec spec_of(const std::string& name, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !(tensor.is_cpu() || tensor.is_cuda())) {
    fail("'", name, "' is a ", c10::str(tensor.layout()), " tensor on the device ",
         tensor.device().str(), "; make it dense, on the CPU or the optimizer's GPU");
  }
  if (tensor.is_inference()) {
    fail("'", name, "' was made under InferenceMode; replace it with its clone()");
  }
  return {.name = name,
          .shape = std::vector<std::size_t>(tensor.sizes().begin(), tensor.sizes().end()),
          .frozen = !tensor.requires_grad()};
}

class module_surveyor {
 public:
  /// If it `freezes`, no parameter counts as requiring a gradient.
  module_surveyor(std::shared_ptr<torch::nn::Module> root, const module_options& options,
                  bool freezes)
      : options_(options), freezes_(freezes) {
    if (!root) {
      fail("the module is null; pass model.ptr()");
    }
    found.root = std::move(root);
    found.modules = {found.root.get()};
    find_blocks();
    const named_tensors parameters = found.root->named_parameters();
    assign_to_units(parameters);
    add_parameters(parameters);
    add_buffers();
  }

  module_survey found;

 private:
  /// A module that is registered twice is one block.
  void find_blocks() {
    const auto submodules = found.root->named_modules("", /*include_self=*/false);
    for (const std::string& pattern : options_.blocks) {
      bool is_found = false;
      for (const auto& each : submodules) {
        if (rest_after(pattern, each.key()) != "") {
          continue;
        }
        is_found = true;
        if (std::ranges::count(found.modules, each.value().get()) == 0) {
          found.modules.push_back(each.value().get());
          unit_names_.push_back(each.key());
        }
      }
      if (!is_found) {
        fail("'", pattern, "' in blocks is no submodule; use the names of named_modules()");
      }
    }
  }

  void assign_to_units(const named_tensors& parameters) {
    for (const std::string& name : covered(parameters, options_.outer, "outer", "parameter")) {
      units_.emplace(parameters[name].unsafeGetTensorImpl(), index_of(outer_unit));
    }
    for (std::size_t unit = 1; unit < unit_names_.size(); ++unit) {
      for (const auto& parameter : found.modules[unit]->named_parameters()) {
        const auto home = units_.emplace(parameter.value().unsafeGetTensorImpl(), unit).first;
        if (home->second != unit) {
          fail("the parameter '", unit_names_[unit], ".", parameter.key(), "' is in two blocks, '",
               unit_names_[home->second], "' and '", unit_names_[unit],
               "'; blocks may not overlap, and modules that share a parameter go in outer");
        }
      }
    }
  }

  /// A tied parameter goes by its first name.
  void add_parameters(const named_tensors& parameters) {
    std::vector<std::vector<tensor_spec>> specs(unit_names_.size());
    std::vector<std::vector<at::Tensor>> tensors(unit_names_.size());
    for (const auto& each : parameters) {
      if (!listed_.insert(each.value().unsafeGetTensorImpl()).second) {
        continue;
      }
      const auto home = units_.find(each.value().unsafeGetTensorImpl());
      if (home == units_.end()) {
        fail("the parameter '", each.key(),
             "' is in no block; list a module that has it in blocks, or list it in outer");
      }
      specs[home->second].push_back(describe(each.key(), each.value()));
      require_own_memory(each.key(), each.value());
      tensors[home->second].push_back(each.value());
    }
    for (std::size_t unit = 0; unit < specs.size(); ++unit) {
      found.model.add_unit(unit_names_[unit], std::move(specs[unit]));
      found.tensors.insert(found.tensors.end(), tensors[unit].begin(), tensors[unit].end());
    }
  }

  [[nodiscard]] tensor_spec describe(const std::string& name, const at::Tensor& parameter) const {
    const tensor_spec plain = spec_of(name, freezes_ ? parameter.detach() : parameter);
    tensor_spec spec = plain;
    if (options_.describe) {
      options_.describe(spec);
    }
    if (spec.name != plain.name || spec.shape != plain.shape || spec.frozen != plain.frozen) {
      fail("describe changed the name, the shape or `frozen` of '", name,
           "'; those come from the module, where set_requires_grad(false) freezes a parameter");
    }
    return spec;
  }

  /// Each parameter is about to get memory of its own, which would undo a tie by `set_data`.
  void require_own_memory(const std::string& name, const at::Tensor& parameter) {
    const auto [first, is_new] =
        starts_.emplace(std::pair{&storage_impl_of(parameter), parameter.storage_offset()}, name);
    if (!is_new && parameter.numel() > 0) {
      fail("the parameters '", first->second, "' and '", name,
           "' are two tensors over the same memory; to tie them, use one tensor in both places");
    }
  }

  void add_buffers() {
    const named_tensors buffers = found.root->named_buffers();
    const auto unsaved = covered(buffers, options_.unsaved_buffers, "unsaved_buffers", "buffer");
    std::vector<tensor_spec> specs;
    for (const auto& each : buffers) {
      if (!unsaved.contains(each.key()) &&
          listed_.insert(each.value().unsafeGetTensorImpl()).second) {
        specs.push_back(spec_of(each.key(), each.value().detach()));
        specs.back().keep_fp32 = !c10::isReducedFloatingType(each.value().scalar_type());
        found.tensors.push_back(each.value());
      }
    }
    if (!specs.empty()) {
      found.model.add_unit("(buffers)", std::move(specs));
    }
  }

  const module_options& options_;
  bool freezes_;
  std::vector<std::string> unit_names_{"(outer)"};
  std::map<const c10::TensorImpl*, std::size_t> units_;
  std::set<const c10::TensorImpl*> listed_;
  std::map<std::pair<c10::StorageImpl*, std::int64_t>, std::string> starts_;
};

}  // namespace shardstep::detail
