#pragma once

// Random access to an array that is offloaded to disk.

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <span>
#include <string>

#include <shardstep/detail/file/scratch_file.hpp>

namespace shardstep::detail {

/// An array of bytes in a `scratch_file`. Any range of it can be read or written, through a small
/// aligned buffer called the window. Only one thread may use it at a time.
class file_array {
 public:
  file_array(const std::string& folder, std::size_t bytes, bool try_direct,
             std::pmr::memory_resource* memory)
      : window_(window_bytes(bytes), memory),
        file_(folder, file_bytes(bytes), try_direct, window_.span()) {}

  /// What an array of `bytes` takes on disk, and in host memory.
  static constexpr std::size_t file_bytes(std::size_t bytes) {
    return round_up(bytes, io_alignment);
  }
  static constexpr std::size_t buffer_bytes(std::size_t bytes) {
    return io_buffer::footprint(window_bytes(bytes));
  }

  [[nodiscard]] const scratch_file& file() const { return file_; }

  /// Reads the range `bytes` into `to`. Each part goes from the window to its place through
  /// `copy(source, destination)`, which takes two spans, so `to` may be on a GPU.
  template <class Copy>
  void copy_out(index_range bytes, std::span<std::byte> to, Copy copy) const {
    for_each_window(bytes, [&](std::size_t offset, std::span<std::byte> blocks, index_range part) {
      file_.transfer({io_direction::read, offset, blocks});
      copy(std::span<const std::byte>{blocks}.subspan(part.begin - offset, part.size()),
           to.subspan(part.begin - bytes.begin, part.size()));
    });
  }

  /// Writes `from` to the range `bytes`, with the same kind of `copy`.
  template <class Copy>
  void copy_in(std::span<const std::byte> from, index_range bytes, Copy copy) const {
    for_each_window(bytes, [&](std::size_t offset, std::span<std::byte> blocks, index_range part) {
      // Only whole blocks are written, so first read those that hold other bytes too.
      const bool shares_first = part.begin != offset;
      const std::size_t last = blocks.size() - io_alignment;
      if (shares_first) {
        file_.transfer({io_direction::read, offset, blocks.first(io_alignment)});
      }
      if (part.end % io_alignment != 0 && (last != 0 || !shares_first)) {
        file_.transfer({io_direction::read, offset + last, blocks.subspan(last)});
      }
      copy(from.subspan(part.begin - bytes.begin, part.size()),
           blocks.subspan(part.begin - offset, part.size()));
      file_.transfer({io_direction::write, offset, blocks});
    });
  }

 private:
  /// A sixteenth of the array, but at least one block and at most 2 MiB.
  static constexpr std::size_t window_bytes(std::size_t bytes) {
    return std::min(file_bytes(divide_up(bytes, 16)), std::size_t{2} << 20U);
  }

  /// Cuts `bytes` into parts that fit the window, and calls `visit(offset, blocks, part)` for each.
  /// `blocks` is the window's room for the whole blocks around the part, which start at `offset`.
  template <class Visit>
  void for_each_window(index_range bytes, Visit visit) const {
    while (!bytes.empty()) {
      const std::size_t offset = bytes.begin / io_alignment * io_alignment;
      const index_range part = bytes.clipped_to({offset, offset + window_.span().size()});
      visit(offset, window_.span().first(file_bytes(part.end - offset)), part);
      bytes.begin = part.end;
    }
  }

  io_buffer window_;
  scratch_file file_;
};

}  // namespace shardstep::detail
