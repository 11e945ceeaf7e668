#pragma once

// Muon's orthogonalisation on the CPU, and its choice of a matrix library.

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/core/float_environment.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/muon/detail/eigen_products.hpp>
#include <shardstep/muon/detail/newton_schulz.hpp>
#include <shardstep/muon/detail/onednn_products.hpp>
#include <shardstep/muon/detail/tiled_algebra.hpp>

namespace shardstep::detail {

template <class Isa>
class orthogonalizer<cpu<Isa>> {
 public:
  explicit orthogonalizer(const cpu<Isa>& device) : device_(device) {}

  void move_to(const cpu<Isa>& device) { device_ = device; }

  static void check_memory(const void* /*address*/) {}

  void operator()(const muon& rule, float* matrix, std::size_t rows, std::size_t columns,
                  const matrix_form& form, std::span<std::byte> workspace) {
    const default_float_environment mode;
    const auto run = [&](auto algebra) {
      orthogonalize(algebra, rule, {matrix, rows, columns, columns}, form, workspace);
    };
    const int threads = device_.thread_count();
#if defined(SHARDSTEP_HAS_ONEDNN)
    if (rule.products == matrix_products::fastest) {
      if (onednn_products::has_bf16()) {
        run(tiled_algebra<onednn_products, bf16>(threads, onednn_));
      } else {
        run(tiled_algebra<onednn_products, float>(threads, onednn_));
      }
      return;
    }
#endif
    run(tiled_algebra<eigen_products, float>(threads, eigen_));
  }

 private:
  cpu<Isa> device_;
  std::vector<tile_worker<eigen_products>> eigen_;
#if defined(SHARDSTEP_HAS_ONEDNN)
  std::vector<tile_worker<onednn_products>> onednn_;
#endif
};

}  // namespace shardstep::detail
