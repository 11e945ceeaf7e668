#pragma once

// The parameters of one unit, whose weights lie in the engine's memory and whose gradients go
// there.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <torch/csrc/autograd/function.h>

#include <shardstep/interop/detail/libtorch_survey.hpp>
#include <shardstep/zero/detail/store/leases.hpp>

namespace shardstep::detail {

class unit_parameters {
 public:
  /// Frees the parameters' own memory, and gives them the `working` type and device.
  unit_parameters(const module_survey& module, unit_id unit, const at::TensorOptions& working,
                  at::ScalarType gradient_type)
      : gradient_options_(working.dtype(gradient_type)) {
    const unit_spec& listed = module.model.unit(unit);
    const std::string caller =
        unit == outer_unit ? "the model" : concat("its block '", listed.name, "'");
    for (const tensor_id id : listed.tensors) {
      const at::Tensor& tensor = module.tensors[index_of(id)];
      const tensor_spec& spec = module.model.tensor(id);
      tensor.set_requires_grad(!spec.frozen);
      empty_out(tensor, spec.keep_fp32 ? working.dtype(at::kFloat) : working);
      storage_impl_of(tensor).set_nbytes(tensor.nbytes());
      parameters_.push_back(
          {tensor, tensor.storage(), &spec, tensor._version(),
           concat("shardstep: the parameter '", spec.name, "' was used outside the call of ",
                  caller,
                  "; call that through shardstep::forward or shardstep::with_weights, and call "
                  "backward(loss) on the sharded_module")});
    }
    withdraw_weights();
  }

  unit_parameters(unit_parameters&&) noexcept = default;
  ~unit_parameters() {
    drop_gradients();
    for (const parameter& each : parameters_) {
      each.memory().set_nbytes(0);
      withdraw_memory(each.memory(), concat("shardstep: the parameter '", each.spec->name,
                                            "' has outlived its sharded_module"));
    }
  }

  [[nodiscard]] bool is_frozen() const {
    return std::ranges::all_of(parameters_, [](const auto& each) { return each.spec->frozen; });
  }

  void lend_weights(const lease& weights) const {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      lend_memory(parameters_[i].memory(), weights.tensors[i]);
    }
  }

  void withdraw_weights() const {
    for (const parameter& each : parameters_) {
      withdraw_memory(each.memory(), each.when_withdrawn);
    }
  }

  /// New versions make autograd refuse a backward pass that saved the old weights.
  void note_new_weights() {
    for (parameter& each : parameters_) {
      each.tensor.unsafeGetTensorImpl()->bump_version();
      each.version = each.tensor._version();
    }
  }

  /// Autograd holds back a parameter's gradient until it has that of every use. Uses from now on
  /// get another node than those so far, so that each side's gradient is added, and freed, on its
  /// own.
  void separate_later_uses() const {
    using torch::autograd::Node;
    for (const parameter& each : parameters_) {
      if (!each.spec->frozen) {
        torch::autograd::impl::set_grad_accumulator(
            each.tensor, c10::weak_intrusive_ptr<Node>(c10::intrusive_ptr<Node>()));
      }
    }
  }

  /// Adds any gradients so far to zeroed `gradients`, and makes autograd add the rest straight
  /// there.
  void collect_gradients_in(const lease& gradients) const {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (!parameters_[i].spec->frozen) {
        at::Tensor& gradient = parameters_[i].tensor.mutable_grad();
        gradient = gradient.defined() ? over(gradients, i).add_(gradient) : over(gradients, i);
      }
    }
  }

  void move_gradients_to(lease& gradients) const {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (parameters_[i].spec->frozen) {
        continue;
      }
      const at::Tensor gradient = std::exchange(parameters_[i].tensor.mutable_grad(), {});
      if (!gradient.defined()) {
        gradients.unused[i] = true;
      } else if (gradient.is_sparse()) {
        over(gradients, i).zero_().add_(gradient);
      } else if (gradient.const_data_ptr() != gradients.tensors[i]) {
        over(gradients, i).copy_(gradient);
      } else {
        gradients.unused[i] = gradient._version() == 0;
      }
    }
  }

  void drop_gradients() const {
    for (const parameter& each : parameters_) {
      each.tensor.mutable_grad().reset();
    }
  }

  void require_no_gradients(const char* otherwise) const {
    for (const parameter& each : parameters_) {
      if (each.tensor.grad().defined()) {
        fail("the parameter '", each.spec->name, "' ", otherwise);
      }
    }
  }

  /// A change in place reaches one rank's working copy at most. It is reported once, so that the
  /// caller can write the right values and go on.
  void require_untouched() {
    for (parameter& each : parameters_) {
      if (!each.tensor.storage().is_alias_of(each.storage)) {
        fail("the parameter '", each.spec->name, "' was given other memory, as by to(), ",
             "set_data or torch::load; do that before the model is wrapped");
      }
      if (each.tensor.requires_grad() == each.spec->frozen) {
        fail("the parameter '", each.spec->name, "' was ", each.spec->frozen ? "thawed" : "frozen",
             " after the model was wrapped; call set_requires_grad before that");
      }
      if (std::exchange(each.version, each.tensor._version()) != each.tensor._version()) {
        fail("the parameter '", each.spec->name, "' was changed in place, which the optimizer ",
             "can neither follow nor undo; set its values with the optimizer's write");
      }
    }
  }

 private:
  struct parameter {
    at::Tensor tensor;
    /// The storage that was lent, which `tensor` may have left since.
    c10::Storage storage;
    const tensor_spec* spec;
    std::int64_t version;
    std::string when_withdrawn;

    [[nodiscard]] c10::StorageImpl& memory() const { return *storage.unsafeGetStorageImpl(); }
  };

  [[nodiscard]] at::Tensor over(const lease& gradients, std::size_t position) const {
    return at::for_blob(gradients.tensors[position], parameters_[position].tensor.sizes())
        .options(gradient_options_)
        .target_device(gradient_options_.device())
        .make_tensor();
  }

  at::TensorOptions gradient_options_;
  std::vector<parameter> parameters_;
};

}  // namespace shardstep::detail
