#pragma once

// Random access to an array that is offloaded to disk.

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <span>
#include <string>

#include <shardstep/detail/file/scratch_file.hpp>

namespace shardstep::detail {

/// An array of bytes in a `scratch_file`. Any range of it can be read or written, through small
/// aligned buffers called windows. Only one thread may use the file at a time.
class file_array {
 public:
  /// A part of the array in a window, which holds the whole blocks around it.
  struct window {
    std::size_t index;
    index_range part;
    /// The blocks, and where they start in the file.
    std::span<std::byte> blocks;
    std::size_t offset;

    [[nodiscard]] std::span<std::byte> bytes() const {
      return blocks.subspan(part.begin - offset, part.size());
    }
  };

  file_array(const std::string& folder, std::size_t bytes, std::size_t windows, bool try_direct,
             std::pmr::memory_resource* memory)
      : windows_(windows),
        buffer_(windows * window_bytes(bytes, windows), memory),
        file_(folder, file_bytes(bytes), try_direct, buffer_.span()) {}

  /// What an array of `bytes` takes on disk, and in host memory.
  static constexpr std::size_t file_bytes(std::size_t bytes) {
    return round_up(bytes, io_alignment);
  }
  static constexpr std::size_t buffer_bytes(std::size_t bytes, std::size_t windows) {
    return io_buffer::footprint(windows * window_bytes(bytes, windows));
  }

  [[nodiscard]] const scratch_file& file() const { return file_; }
  [[nodiscard]] std::size_t windows() const { return windows_; }

  /// Cuts `bytes` into parts, and calls `visit(window)` for each. They take the windows in turn,
  /// starting with number `first`.
  template <class Visit>
  void for_each_window(index_range bytes, std::size_t first, Visit visit) const {
    const std::size_t size = buffer_.span().size() / windows_;
    for (std::size_t turn = first; !bytes.empty(); ++turn) {
      const std::size_t offset = bytes.begin / io_alignment * io_alignment;
      const index_range part = bytes.clipped_to({offset, offset + size});
      const std::size_t index = turn % windows_;
      visit(window{index, part, buffer_.span().subspan(index * size, file_bytes(part.end - offset)),
                   offset});
      bytes.begin = part.end;
    }
  }

  void read(const window& into) const {
    file_.transfer({io_direction::read, into.offset, into.blocks});
  }

  /// Only whole blocks are written. So before a window is filled, this reads those of its blocks
  /// that hold other bytes too.
  void read_edges(const window& into) const {
    const bool shares_first = into.part.begin != into.offset;
    const std::size_t last = into.blocks.size() - io_alignment;
    if (shares_first) {
      file_.transfer({io_direction::read, into.offset, into.blocks.first(io_alignment)});
    }
    if (into.part.end % io_alignment != 0 && (last != 0 || !shares_first)) {
      file_.transfer({io_direction::read, into.offset + last, into.blocks.subspan(last)});
    }
  }
  void write(const window& from) const {
    file_.transfer({io_direction::write, from.offset, from.blocks});
  }

  /// Reads the range `bytes` into `to`. Each part goes from a window to its place through
  /// `copy(source, destination)`, which takes two spans, so `to` may be on a GPU.
  template <class Copy>
  void copy_out(index_range bytes, std::span<std::byte> to, Copy copy) const {
    for_each_window(bytes, 0, [&](const window& staged) {
      read(staged);
      copy(staged.bytes(), to.subspan(staged.part.begin - bytes.begin, staged.part.size()));
    });
  }

  /// Writes `from` to the range `bytes`, with the same kind of `copy`.
  template <class Copy>
  void copy_in(std::span<const std::byte> from, index_range bytes, Copy copy) const {
    for_each_window(bytes, 0, [&](const window& staged) {
      read_edges(staged);
      copy(from.subspan(staged.part.begin - bytes.begin, staged.part.size()), staged.bytes());
      write(staged);
    });
  }

 private:
  /// Together they are a sixteenth of the array. Each is at least one block, and at most 2 MiB
  /// alone or 8 MiB in a ring, which is long enough for the kernel to keep a disk's queues full.
  static constexpr std::size_t window_bytes(std::size_t bytes, std::size_t windows) {
    return std::min(file_bytes(divide_up(bytes, 16 * windows)),
                    std::size_t{windows > 1 ? 8U : 2U} << 20U);
  }

  std::size_t windows_;
  io_buffer buffer_;
  scratch_file file_;
};

}  // namespace shardstep::detail
