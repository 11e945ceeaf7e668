#pragma once

// Muon's step on the caller's own buffers, and the scratch memory that it takes.

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <span>
#include <vector>

#include <shardstep/core/matrix_form.hpp>
#include <shardstep/core/tensor_shape.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/memory/host_memory.hpp>
#include <shardstep/muon/detail/newton_schulz.hpp>
#include <shardstep/muon/detail/workspace.hpp>
#include <shardstep/rules/muon.hpp>
#include <shardstep/steps/step.hpp>
#include <shardstep/storage/split_weights.hpp>

namespace shardstep {

template <compute_device Device>
class muon_scratch;

namespace detail {

template <class Device>
inline constexpr bool is_muon_scratch<muon_scratch<Device>> = true;

template <class T, std::size_t Extent>
std::span<T> slice_of(std::span<T, Extent> array, std::size_t first, std::size_t size) {
  return array.subspan(first, size);
}
template <class Half>
auto slice_of(master_weights<Half> weights, std::size_t first, std::size_t size) {
  return master_weights{weights.working.subspan(first, size), weights.master.subspan(first, size)};
}
template <class Remainder>
auto slice_of(split_weights<Remainder> weights, std::size_t first, std::size_t size) {
  return split_weights{weights.working.subspan(first, size),
                       weights.remainder.subspan(first, size)};
}

/// What a `muon_scratch` holds: the direction u of one matrix, and then the workspace.
template <class Device>
struct muon_memory {
  orthogonalizer<Device> orthogonalize;
  allocation<std::byte> bytes;

  static std::size_t bytes_for(const matrix_batch& batch) {
    return (sizeof(float) * batch.matrix_size()) + workspace_alignment +
           orthogonalizer_bytes(batch.rows, batch.columns);
  }
};

}  // namespace detail

/// The memory and the library handles for Muon's steps. It carries nothing from one step to the
/// next, so one serves every tensor, but only one step at a time. On a GPU it must outlive the work
/// that is queued with it.
template <compute_device Device>
class muon_scratch {
 public:
  /// Makes room for the largest matrix in tensors of these shapes. `memory` is borrowed; null takes
  /// the device's own. Throws `resource_error` if it has no room.
  muon_scratch(const Device& device, const std::vector<tensor_shape>& shapes,
               std::pmr::memory_resource* memory = nullptr)
      : held_{detail::orthogonalizer<Device>(device),
              {bytes_for(shapes), memory != nullptr ? memory : default_memory(device)}} {}

  [[nodiscard]] std::size_t bytes() const { return held_.bytes.size(); }

  friend detail::muon_memory<Device>& memory_of(muon_scratch& scratch) { return scratch.held_; }

 private:
  static std::size_t bytes_for(const std::vector<tensor_shape>& shapes) {
    std::size_t most = 0;
    for (const tensor_shape& shape : shapes) {
      const auto batch = detail::matrices_of("a tensor of the muon_scratch", shape, {});
      most = std::max(most, detail::muon_memory<Device>::bytes_for(batch));
    }
    return most;
  }

  detail::muon_memory<Device> held_;
};

/// Updates one row-major tensor with Muon; `form` says which matrices it holds. The buffers are as
/// for any other rule. Throws `usage_error`, with nothing changed, on bad arguments.
template <class Device, class Weights, class Gradient, class Momentum>
  requires detail::step_arguments<Device, detail::muon_direction, Weights, Gradient, Momentum>
void step(const Device& device, const muon& rule, const step_context& context, Weights weights,
          Gradient gradient, Momentum momentum, muon_scratch<Device>& scratch,
          const tensor_shape& shape, const matrix_form& form = {}) {
  using storage = typename detail::storage_of<Weights>::type;
  detail::muon_memory<Device>& memory = memory_of(scratch);

  detail::check_rule(rule);
  detail::check_context(context);
  const detail::checked_buffers<storage, 1> checked(detail::stored_weights(weights), gradient,
                                                    momentum);
  const detail::matrix_batch batch = detail::matrices_of("the tensor", shape, form);
  if (shape.size() != gradient.size()) {
    detail::fail("the shape ", shape.text(), " has ", shape.size(), " elements, but the buffers ",
                 gradient.size(), "; pass the shape of this tensor");
  }
  if (gradient.empty()) {
    return;
  }
  if (memory.bytes_for(batch) > scratch.bytes()) {
    detail::fail("the shape ", shape.text(), " needs ", memory.bytes_for(batch),
                 " bytes of scratch, but there are ", scratch.bytes(),
                 "; add it to the shapes of the muon_scratch");
  }
  // The first pass checks its own buffers, but it would have moved the momentum before the second.
  detail::weight_access<storage>::for_each_buffer(
      detail::stored_weights(weights),
      [&](auto /*name*/, auto array) { memory.orthogonalize.check_memory(array.data()); });

  std::span<std::byte> workspace = memory.bytes.span();
  const std::span u{detail::take_matrix<float>(workspace, batch.rows, batch.columns).data,
                    batch.matrix_size()};
  memory.orthogonalize.move_to(device);
  for (std::size_t first = 0; first < gradient.size(); first += u.size()) {
    step_context of_matrix = context;
    of_matrix.first_index += first;
    step(device, detail::direction_pass(rule), of_matrix, u, gradient.subspan(first, u.size()),
         momentum.subspan(first, u.size()));
    memory.orthogonalize(rule, u.data(), batch.rows, batch.columns, form, workspace);
    of_matrix.grad_scale = 1.0;
    step(device, detail::weight_pass(rule), of_matrix, detail::slice_of(weights, first, u.size()),
         u);
  }
}

/// Chosen only for wrong buffers, to report the first mistake as any other step does.
template <class Device, class Weights, class Gradient, class Momentum>
  requires(!detail::step_arguments<Device, detail::muon_direction, Weights, Gradient, Momentum>)
void step(const Device& device, const muon& rule, const step_context& context,
          const Weights& weights, const Gradient& gradient, const Momentum& momentum,
          muon_scratch<Device>& /*scratch*/, const tensor_shape& /*shape*/,
          const matrix_form& /*form*/ = {}) {
  step(device, detail::direction_pass(rule), context, weights, gradient, momentum);
}

}  // namespace shardstep
