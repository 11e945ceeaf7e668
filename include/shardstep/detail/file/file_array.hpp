#pragma once

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <span>
#include <string>

#include <shardstep/core/blocks.hpp>
#include <shardstep/detail/file/scratch_file.hpp>

namespace shardstep::detail {

/// An array in a `scratch_file`, of which any range can be read or written through a small window.
/// One thread uses it at a time.
class file_array {
 public:
  file_array(const std::string& folder, std::size_t bytes, bool try_direct,
             std::pmr::memory_resource* memory)
      : window_(window_bytes(bytes), memory),
        file_(folder, file_bytes(bytes), try_direct, window_.span()) {}

  static constexpr std::size_t file_bytes(std::size_t bytes) {
    return round_up(bytes, io_alignment);
  }
  static constexpr std::size_t buffer_bytes(std::size_t bytes) {
    return io_buffer::footprint(window_bytes(bytes));
  }

  [[nodiscard]] const scratch_file& file() const { return file_; }
  [[nodiscard]] std::size_t buffer_bytes() const { return window_.bytes(); }

  /// Calls `take(done, stretch)` for consecutive stretches of the elements in `range`, where `done`
  /// counts the elements before.
  template <class T, class Take>
  void read(index_range range, Take take) const {
    for_each_window<T>(range, [&](const window& part) {
      file_.transfer(io_direction::read, part.offset, part.aligned);
      take(part.done, std::span<const T>{part.template wanted<T>()});
    });
  }

  /// The same with `give(done, stretch)`, which sets them.
  template <class T, class Give>
  void write(index_range range, Give give) const {
    for_each_window<T>(range, [&](const window& part) {
      // The first and last blocks may hold other elements too.
      const std::size_t last = part.aligned.size() - io_alignment;
      if (part.inside.begin != 0) {
        file_.transfer(io_direction::read, part.offset, part.aligned.first(io_alignment));
      }
      if (part.inside.end != part.aligned.size() && (last != 0 || part.inside.begin == 0)) {
        file_.transfer(io_direction::read, part.offset + last, part.aligned.subspan(last));
      }
      give(part.done, part.template wanted<T>());
      file_.transfer(io_direction::write, part.offset, part.aligned);
    });
  }

  /// The same for a range of bytes and a caller's buffer, through `copy(from, to)` on spans.
  template <class Copy>
  void copy_out(index_range bytes, std::span<std::byte> to, Copy copy) const {
    read<std::byte>(bytes, [&](std::size_t done, std::span<const std::byte> stretch) {
      copy(stretch, to.subspan(done, stretch.size()));
    });
  }
  template <class Copy>
  void copy_in(std::span<const std::byte> from, index_range bytes, Copy copy) const {
    write<std::byte>(bytes, [&](std::size_t done, std::span<std::byte> stretch) {
      copy(from.subspan(done, stretch.size()), stretch);
    });
  }

 private:
  struct window {
    std::size_t offset;
    std::span<std::byte> aligned;
    /// The bytes of `aligned` that were asked for.
    index_range inside;
    std::size_t done;

    template <class T>
    [[nodiscard]] std::span<T> wanted() const {
      return {reinterpret_cast<T*>(aligned.data() + inside.begin), inside.size() / sizeof(T)};
    }
  };

  /// A sixteenth of the array, between one block and 2 MiB.
  static constexpr std::size_t window_bytes(std::size_t bytes) {
    return std::min(file_bytes(divide_up(bytes, 16)), std::size_t{2} << 20U);
  }

  template <class T, class Visit>
  void for_each_window(index_range range, Visit visit) const {
    const index_range bytes{range.begin * sizeof(T), range.end * sizeof(T)};
    for (std::size_t next = bytes.begin; next < bytes.end;) {
      const std::size_t offset = next / io_alignment * io_alignment;
      const std::size_t end = std::min(bytes.end, offset + window_.span().size());
      visit(window{offset,
                   window_.span().first(file_bytes(end - offset)),
                   {next - offset, end - offset},
                   (next - bytes.begin) / sizeof(T)});
      next = end;
    }
  }

  io_buffer window_;
  scratch_file file_;
};

}  // namespace shardstep::detail
