#pragma once

// libtorch's tensors as the flat arrays that a step takes.

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include <ATen/core/Tensor.h>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

/// Such as "[2, 3]".
inline std::string shape_text(const at::Tensor& tensor) { return c10::str(tensor.sizes()); }

/// The order in which a tensor's elements fill its memory, if it is one that libtorch has a name
/// for. Tensors of one shape and one order can be stepped together as flat arrays.
inline std::optional<at::MemoryFormat> order_of(const at::Tensor& tensor) {
  using enum at::MemoryFormat;
  for (const at::MemoryFormat order : {Contiguous, ChannelsLast, ChannelsLast3d}) {
    if (tensor.is_contiguous(order)) {
      return order;
    }
  }
  return std::nullopt;
}

/// Returns the order of a tensor, or refuses one that is not an array of fp32, bf16 or fp16 in host
/// memory. `name()` says which it is.
template <class Name>
at::MemoryFormat check_tensor(const at::Tensor& tensor, const Name& name) {
  if (!tensor.defined()) {
    fail(name(), " is undefined; leave it out");
  }
  if (!tensor.is_cpu()) {
    fail(name(), " is on the device ", tensor.device().str(), "; move the model to the CPU");
  }
  if (const at::ScalarType type = tensor.scalar_type();
      type != at::kFloat && type != at::kBFloat16 && type != at::kHalf) {
    fail(name(), " has the dtype ", c10::toString(type),
         "; convert the model with to(torch::kFloat)");
  }
  if (tensor.layout() != at::kStrided) {
    fail(name(), " has the layout ", c10::str(tensor.layout()), "; make it dense");
  }
  if (tensor.is_inference()) {
    fail(name(), " was made under InferenceMode; replace it with its clone()");
  }
  const std::optional<at::MemoryFormat> order = order_of(tensor);
  if (!order) {
    fail(name(), " is not contiguous, with the shape ", shape_text(tensor), " and the strides ",
         c10::str(tensor.strides()), "; replace it with its contiguous()");
  }
  return *order;
}

/// The elements in the order of their memory. `T` must be stored as the tensor's dtype is.
template <class T = float>
std::span<T> elements_of(const at::Tensor& tensor) {
  return {static_cast<T*>(tensor.data_ptr()), static_cast<std::size_t>(tensor.numel())};
}

}  // namespace shardstep::detail
