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
    const std::vector<placed<entry>> table = entries_of(host);
    for (const placed<entry>& each : table) {
      check_reachable(each.tensor.view);
    }
    table_ = {table.size(), memory != nullptr ? memory : default_memory(device)};
    copy_now(device.stream, table.data(), table_.data(), table.size());
  }

  /// Takes the entries of a table with the same tensors, and waits for them to be copied.
  void rewrite(const cuda& device, const tensor_table<Precision, StateCount>& host) const {
    copy_now(device.stream, entries_of(host).data(), table_.data(), table_.size());
  }

  [[nodiscard]] many_tensors<entry> tensors() const {
    return {table_.data(), table_.size(), blocks_};
  }

 private:
  static std::vector<placed<entry>> entries_of(const tensor_table<Precision, StateCount>& host) {
    std::vector<placed<entry>> table;
    for (std::size_t i = 0; i < host.entries.size(); ++i) {
      if (const index_range span = host.gradients.blocks.spans()[i]; !span.empty()) {
        table.push_back({host.entries[i], span.size(), span.begin / block_size});
      }
    }
    return table;
  }

  allocation<placed<entry>> table_;
  std::size_t blocks_;
};

}  // namespace shardstep::detail
