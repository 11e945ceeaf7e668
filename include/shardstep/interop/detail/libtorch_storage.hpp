#pragma once

// Parameters whose memory is borrowed. Views, and the tensors that autograd saves, share their
// parameter's StorageImpl. So they all follow when its pointer is changed, and all throw once it
// has none.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>

#include <torch/nn/module.h>
#include <torch/version.h>

#include <shardstep/core/text.hpp>
#include <shardstep/zero/detail/geometry/formats.hpp>

static_assert(TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 213,
              "shardstep: a module under ZeRO needs libtorch 2.13 or later");

namespace shardstep::detail {

/// A module holder such as `torch::nn::Linear`, or any pointer to a module.
template <class Pointer>
concept module_pointer = requires(Pointer& module) {
  { *module } -> std::convertible_to<const torch::nn::Module&>;
};

inline at::ScalarType dtype_of(format type) {
  if (type == format::fp32) {
    return at::kFloat;
  }
  return type == format::bf16 ? at::kBFloat16 : at::kHalf;
}

inline format format_of_dtype(at::ScalarType dtype) {
  for (const format type : {format::fp32, format::bf16, format::fp16}) {
    if (dtype_of(type) == dtype) {
      return type;
    }
  }
  fail("weights cannot have the dtype ", c10::toString(dtype), "; use Float, BFloat16 or Half");
}

inline c10::StorageImpl& storage_impl_of(const at::Tensor& tensor) {
  return *tensor.storage().unsafeGetStorageImpl();
}

inline void lend_memory(c10::StorageImpl& storage, std::byte* memory) {
  storage.set_data_ptr_noswap({memory, storage.device()});
  storage.clear_data_ptr_access_error_msg_();
}

/// From now on, whatever touches the elements gets a `c10::Error` with this message.
inline void withdraw_memory(c10::StorageImpl& storage, const std::string& message) {
  storage.set_data_ptr_noswap({nullptr, storage.device()});
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

/// Makes a parameter contiguous, over a new storage of no bytes. It gets a version counter of its
/// own too, since parameters that were cut from one tensor share theirs.
inline void empty_out(const at::Tensor& parameter, const at::TensorOptions& options) {
  const at::Tensor shell = at::empty({0}, options);
  shell.unsafeGetTensorImpl()->set_sizes_contiguous(parameter.sizes());
  storage_impl_of(shell).set_resizable(false);
  parameter.mutable_grad().reset();
  parameter.set_data(shell);
  parameter.unsafeGetTensorImpl()->set_version_counter(
      c10::VariableVersion(static_cast<std::uint32_t>(parameter._version()) + 1));
}

inline void drop_values(const at::Tensor& parameter, const std::string& name) {
  empty_out(parameter, parameter.options());
  withdraw_memory(storage_impl_of(parameter),
                  concat("shardstep: the parameter '", name,
                         "' has values only while a sharded_module wraps its model"));
}

inline bool lacks_values(const at::Tensor& parameter) {
  return parameter.storage().nbytes() == 0 && parameter.numel() > 0;
}

}  // namespace shardstep::detail
