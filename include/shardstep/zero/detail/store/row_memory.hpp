#pragma once

// The memory of one row of the array table.

#include <cstddef>
#include <memory_resource>
#include <span>

#include <shardstep/memory/allocation.hpp>
#include <shardstep/zero/detail/geometry/array_table.hpp>

namespace shardstep::detail {

/// An allocation of its own, or a place in the memory that all ranks map. It is not yet committed.
class row_memory {
 public:
  row_memory() = default;

  /// `shared` is the start of that memory, if there is any. It must outlive this.
  row_memory(const array_spec& row, const placement& places, std::pmr::memory_resource* own,
             std::byte* shared) {
    if (row.shared == sharing::none) {
      own_ = {row.bytes, own};
      bytes_ = own_.span();
    } else if (row.shared == sharing::readable) {
      bytes_ = {shared + row.part_of(places.rank).begin, row.bytes};
    } else {
      bytes_ = {shared + row.offset, row.bytes * places.world_size};
    }
  }

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::span<std::byte> span() const { return bytes_; }

 private:
  allocation<std::byte> own_;
  std::span<std::byte> bytes_;
};

}  // namespace shardstep::detail
