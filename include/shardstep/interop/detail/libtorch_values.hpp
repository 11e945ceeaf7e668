#pragma once

// How values pass between a module and its engine outside training: the first weights go in, and
// buffers go in before a save and come out after a load.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/interop/detail/libtorch_arrays.hpp>
#include <shardstep/interop/detail/libtorch_survey.hpp>
#include <shardstep/zero/detail/engine/engine.hpp>

namespace shardstep::detail {

class module_values {
 public:
  /// Collective. Gives the engine rank 0's weights, and leaves the module as it is.
  module_values(engine& borrowed, const module_survey& module, const module_options& options,
                const at::TensorOptions& working)
      : engine_(borrowed), module_(module) {
    for (const tensor_id tensor : module_.model.tensors()) {
      if (module_.is_buffer(tensor)) {
        check_buffer(tensor, working.dtype().toScalarType());
        buffers_.push_back(tensor);
      } else if (!lacks_values(held(tensor))) {
        check_parameter(tensor, working);
      } else if (!options.initialize) {
        unset_.push_back(name(tensor));
      }
    }
    initialize(options);
    for (const tensor_id tensor : module_.model.tensors()) {
      if (!module_.is_buffer(tensor) && !lacks_values(held(tensor))) {
        engine_.write_from_first_rank(tensor, elements_of(copy_in_fp32(tensor)));
      }
    }
  }

  void require_all_set() const {
    if (!unset_.empty()) {
      fail("the parameter '", unset_.front(), "' was built without weights and has none yet; ",
           "load them from a file, or set initialize in the module's options");
    }
  }

  /// Collective. A tied parameter answers to each of its names.
  [[nodiscard]] at::Tensor read_parameter(std::string_view wanted) const {
    const named_tensors parameters = module_.root->named_parameters();
    if (const at::Tensor* parameter = parameters.find(std::string(wanted))) {
      for (const tensor_id tensor : module_.model.tensors()) {
        if (held(tensor).is_same(*parameter)) {
          return read(tensor);
        }
      }
    }
    fail("the wrapped module has no parameter '", wanted, "'; use the names of ",
         "named_parameters(), and take a buffer from named_buffers()");
  }

  void before_saving() const {
    require_all_set();
    for (const tensor_id buffer : buffers_) {
      const at::Tensor own = held(buffer).detach().cpu();
      const at::Tensor values = copy_in_fp32(buffer);
      if (!own.is_floating_point() && !values.to(own.scalar_type()).equal(own)) {
        print_line(concat("shardstep: the buffer '", name(buffer), "' has integers that are saved ",
                          "rounded, since files have it in fp32"));
      }
      engine_.write_from_first_rank(buffer, elements_of(values));
    }
  }

  void after_loading(std::span<const std::string> missing) {
    const auto was_loaded = [&](const std::string& tensor) {
      return std::ranges::find(missing, tensor) == missing.end();
    };
    std::erase_if(unset_, was_loaded);
    for (const tensor_id buffer : buffers_) {
      if (was_loaded(name(buffer))) {
        held(buffer).detach().copy_(read(buffer));
      }
    }
  }

 private:
  [[nodiscard]] const at::Tensor& held(tensor_id id) const { return module_.tensors[index_of(id)]; }
  [[nodiscard]] const std::string& name(tensor_id id) const {
    return module_.model.tensor(id).name;
  }

  [[nodiscard]] at::Tensor copy_in_fp32(tensor_id tensor) const {
    return at::empty(held(tensor).sizes(), at::kFloat).copy_(held(tensor).detach());
  }

  /// Collective. A whole tensor in fp32 on the CPU.
  [[nodiscard]] at::Tensor read(tensor_id tensor) const {
    at::Tensor values = at::empty(held(tensor).sizes(), at::kFloat);
    engine_.read(tensor, 0, elements_of(values));
    return values;
  }

  void check_parameter(tensor_id id, const at::TensorOptions& working) const {
    if (held(id).scalar_type() != at::kFloat && held(id).dtype() != working.dtype()) {
      fail("the parameter '", name(id), "' has the dtype ", c10::toString(held(id).scalar_type()),
           ", but this precision computes in ", c10::toString(working.dtype().toScalarType()),
           "; convert the parameter to that, or to Float");
    }
    if (!held(id).is_cpu() && held(id).device() != working.device()) {
      fail("the parameter '", name(id), "' is on the device ", held(id).device().str(),
           ", but the optimizer is on ", working.device().str(), "; move the model with to()");
    }
  }

  /// A buffer is saved in fp32, unless it has 16 bits. Integers up to 2^24 fit in that.
  void check_buffer(tensor_id id, at::ScalarType working) const {
    const at::ScalarType own = held(id).scalar_type();
    const at::ScalarType saved = module_.model.tensor(id).keep_fp32 ? at::kFloat : working;
    const bool fits_in_fp32 =
        c10::isIntegralType(own, /*includeBool=*/true) || own == at::kBFloat16 || own == at::kHalf;
    if (own != saved && (saved != at::kFloat || !fits_in_fp32)) {
      fail("the buffer '", name(id), "' has the dtype ", c10::toString(own),
           ", and would be saved as ", c10::toString(saved), "; ",
           c10::isFloatingType(own) ? "convert it with set_data, or " : "",
           "leave it out of files by listing it in unsaved_buffers");
    }
  }

  /// Fills the parameters that were built without weights, and zeroes the rest. Each rank makes
  /// every tensor in turn, even one of which it owns nothing. So ranks that draw from equally
  /// seeded generators keep slices of the same model, however many they are.
  void initialize(const module_options& options) const {
    const at::NoGradGuard no_grad;
    std::size_t made = 0;
    at::Tensor flat;
    const auto make_until = [&](std::size_t end) {
      for (; made < end; ++made) {
        flat.reset();
        flat = first_values(tensor_id{made}, options).reshape(-1);
      }
    };
    const auto fill = [&](tensor_id tensor, std::size_t first, std::span<float> values) {
      make_until(index_of(tensor) + 1);
      const auto count = static_cast<std::int64_t>(values.size());
      at::from_blob(values.data(), {count}, at::kFloat)
          .copy_(flat.narrow(0, static_cast<std::int64_t>(first), count));
    };
    engine_.initialize(fill);
    make_until(module_.tensors.size());
  }

  [[nodiscard]] at::Tensor first_values(tensor_id id, const module_options& options) const {
    if (module_.is_buffer(id) || !lacks_values(held(id)) || !options.initialize) {
      return at::zeros({}, at::kFloat).expand({held(id).numel()});
    }
    at::Tensor values = at::zeros(held(id).sizes(), at::kFloat);
    options.initialize(name(id), values);
    if (!values.defined() || values.sizes() != held(id).sizes()) {
      fail("initialize changed the shape of '", name(id), "'; fill the tensor that it is given");
    }
    return values;
  }

  engine& engine_;
  const module_survey& module_;
  std::vector<tensor_id> buffers_;
  /// The parameters that wait for a file.
  std::vector<std::string> unset_;
};

}  // namespace shardstep::detail
