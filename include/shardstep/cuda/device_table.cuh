#pragma once

// The table from which one kernel launch finds all the tensors of a list.

#include <cstddef>
#include <memory_resource>
#include <vector>

#include <shardstep/cuda/check.cuh>
#include <shardstep/cuda/device.cuh>
#include <shardstep/cuda/memory.cuh>
#include <shardstep/cuda/update_kernel.cuh>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/steps/tensor_list.hpp>

namespace shardstep::detail {

template <class Precision, std::size_t StateCount>
void check_reachable(const tensor_view<Precision, StateCount>& tensor) {
  for (const void* array : arrays_of(tensor).at) {
    if (array != nullptr) {
      check_reachable(array);
    }
  }
}

/// A `tensor_table` in the GPU's memory.
template <class Precision, std::size_t StateCount>
class device_table {
  using entry = typename tensor_table<Precision, StateCount>::entry;

 public:
  /// Allocates it, from `memory` if that is not null, and waits for it to be copied.
  device_table(const cuda& device, const tensor_table<Precision, StateCount>& host,
               std::pmr::memory_resource* memory)
      : blocks_(host.gradients.blocks.padded_size() / block_size) {
    std::vector<placed<entry>> table;
    for (std::size_t i = 0; i < host.entries.size(); ++i) {
      if (const index_range span = host.gradients.blocks.spans()[i]; !span.empty()) {
        check_reachable(host.entries[i].view);
        table.push_back({host.entries[i], span.size(), span.begin / block_size});
      }
    }
    table_ = {table.size(), memory != nullptr ? memory : default_memory(device)};
    copy_now(device.stream, table.data(), table_.data(), table.size());
  }

  [[nodiscard]] many_tensors<entry> tensors() const {
    return {table_.data(), table_.size(), blocks_};
  }

 private:
  allocation<placed<entry>> table_;
  std::size_t blocks_;
};

}  // namespace shardstep::detail
