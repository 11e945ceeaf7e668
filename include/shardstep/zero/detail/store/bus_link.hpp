#pragma once

// The way between a GPU and an array that is offloaded from it. It has streams of its own, so that
// the disk, the bus and the links between GPUs all work at once, and the caller waits for none:
//
//   disk stream       reads into a ring of pinned windows, as far ahead as that has room
//   bus stream        uploads each window once it is read and its destination is free
//   store's stream    gathers what has been uploaded

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include <shardstep/detail/file/file_array.hpp>
#include <shardstep/zero/detail/lockstep/checked_queue.hpp>

namespace shardstep::detail {

/// Later work on the store's transfer stream waits for each of these copies.
class bus_link {
 public:
  /// The store's event after which some of the GPU's memory is free. Without one, it is free once
  /// the store's transfer stream has done its work so far.
  using free_after = std::optional<std::size_t>;

  /// `file` is null for an array in host memory.
  bus_link(const checked_queue& store, const file_array* file)
      : store_(store),
        file_(file),
        bus_(store->make_side_queue(file != nullptr ? file->windows() : 0)),
        disk_(file != nullptr ? store->make_side_queue(file->windows()) : nullptr) {}

  void upload(std::span<const std::byte> from, std::span<std::byte> to, free_after event) const {
    await_room(event);
    bus_->copy(from, to);
    store_->follow(*bus_);
  }

  /// By the time that a read fails, the caller has its handle. So the GPU then gets NaNs, which
  /// cannot be mistaken for weights.
  void read(index_range bytes, std::span<std::byte> to, free_after event) {
    await_room(event);
    file_->for_each_window(bytes, turn_, [&](const file_array::window& staged) {
      disk_->follow(*bus_, staged.index);
      disk_->call_on_host(
          store_.as_file_task([file = file_, staged] { file->read(staged); },
                              [staged] { std::ranges::fill(staged.bytes(), std::byte{0xff}); }));
      bus_->follow(*disk_);
      bus_->copy(staged.bytes(), to.subspan(staged.part.begin - bytes.begin, staged.part.size()));
      bus_->record(stream::transfer, staged.index);
      turn_ = staged.index + 1;
    });
    store_->follow(*bus_);
  }

  /// Writes what the store's transfer stream has left in `from`. That stream goes on once the bytes
  /// are in the ring, and later reads come after the writes.
  void write(std::span<const std::byte> from, index_range bytes) {
    await_room(std::nullopt);
    file_->for_each_window(bytes, turn_, [&](const file_array::window& staged) {
      const auto on_disk = [&](void (file_array::*work)(const file_array::window&) const) {
        disk_->follow(*bus_, staged.index);
        disk_->call_on_host(
            store_.as_file_task([=, file = file_] { (file->*work)(staged); }, [] {}));
        disk_->record(stream::transfer, staged.index);
      };
      if (staged.part.size() != staged.blocks.size()) {
        on_disk(&file_array::read_edges);
      }
      bus_->follow(*disk_, staged.index);
      bus_->copy(from.subspan(staged.part.begin - bytes.begin, staged.part.size()), staged.bytes());
      bus_->record(stream::transfer, staged.index);
      on_disk(&file_array::write);
      turn_ = staged.index + 1;
    });
    store_->follow(*bus_);
  }

  /// Blocks the calling thread until the file is not in use.
  void await_disk() const {
    if (disk_) {
      disk_->synchronize();
    }
  }

 private:
  void await_room(free_after event) const {
    event ? bus_->follow(*store_, *event) : bus_->follow(*store_);
  }

  const checked_queue& store_;
  const file_array* file_;
  std::unique_ptr<transfer_queue> bus_;
  std::unique_ptr<transfer_queue> disk_;
  /// The window that is next in turn.
  std::size_t turn_ = 0;
};

}  // namespace shardstep::detail
