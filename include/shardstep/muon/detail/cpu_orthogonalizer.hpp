#pragma once

// Muon's orthogonalisation on the CPU, and its choice of a matrix library.

#include <cstddef>
#include <span>

#include <shardstep/core/float_environment.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/muon/detail/eigen_products.hpp>
#include <shardstep/muon/detail/newton_schulz.hpp>
#include <shardstep/muon/detail/tiled_algebra.hpp>

namespace shardstep::detail {

template <class Isa>
class orthogonalizer<cpu<Isa>> {
 public:
  explicit orthogonalizer(const cpu<Isa>& device) : device_(device) {}

  void operator()(const muon& rule, float* matrix, std::size_t rows, std::size_t columns,
                  const matrix_form& form, std::span<std::byte> workspace) {
    const default_float_environment mode;
    orthogonalize(tiled_algebra<cpu<Isa>, eigen_products>(device_), rule,
                  {matrix, rows, columns, columns}, form, workspace);
  }

 private:
  cpu<Isa> device_;
};

}  // namespace shardstep::detail
