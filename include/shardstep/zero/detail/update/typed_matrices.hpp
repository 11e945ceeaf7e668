#pragma once

// Muon's work on whole matrices, with the types that the engine has erased.

#include <cstddef>
#include <span>

#include <shardstep/rules/muon.hpp>
#include <shardstep/steps/tensor_view.hpp>
#include <shardstep/storage/precision.hpp>
#include <shardstep/zero/detail/update/rule_ops.hpp>

namespace shardstep::detail {

/// <shardstep/muon.hpp> defines it for the CPU, and <shardstep/muon.cuh> for a GPU.
template <class Device>
class orthogonalizer;

template <class Gradient, class State, class Device>
class typed_matrices final : public matrix_ops {
  static_assert(
      requires { sizeof(orthogonalizer<Device>); },
      "shardstep: muon needs <shardstep/muon.hpp>, or on a GPU <shardstep/muon.cuh>");

 public:
  typed_matrices(const muon& rule, const Device& device)
      : rule_(rule), device_(device), orthogonalizer_(device) {}

  void write_direction(const step_context& context, const std::byte* gradient, std::byte* momentum,
                       std::span<float> direction) override {
    const tensor_view<precision::policy<float, Gradient, State>, 1> view{
        {direction.data()},
        reinterpret_cast<const Gradient*>(gradient),
        {{reinterpret_cast<State*>(momentum)}}};
    backend<Device>::update(device_, direction_pass(rule_), context, view, direction.size());
  }

  void orthogonalize(float* matrix, const matrix_batch& shape, const matrix_form& form,
                     std::span<std::byte> workspace) override {
    orthogonalizer_(rule_, matrix, shape.rows, shape.columns, form, workspace);
  }

 private:
  const muon& rule_;
  Device device_;
  orthogonalizer<Device> orthogonalizer_;
};

/// Null unless the rule is Muon.
template <class Rule, class Precision, class Device>
matrix_ops* new_matrix_ops([[maybe_unused]] const Rule& rule, [[maybe_unused]] const Device& device,
                           [[maybe_unused]] const step_site& site) {
  if constexpr (is_matrix_rule<Rule>) {
    using state = typename Precision::state;
    const Device mine = device.shared_by(site.ranks_in_process);
    if (site.accumulated) {
      return new typed_matrices<float, state, Device>(rule, mine);
    }
    return new typed_matrices<typename Precision::gradient, state, Device>(rule, mine);
  } else {
    return nullptr;
  }
}

}  // namespace shardstep::detail
