#pragma once

// One array over the model, as a rank holds it: in the device's memory, the host's, or a file.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <shardstep/detail/file/file_array.hpp>
#include <shardstep/zero/detail/geometry/array_table.hpp>
#include <shardstep/zero/detail/geometry/lent_tensors.hpp>
#include <shardstep/zero/detail/geometry/topology.hpp>
#include <shardstep/zero/detail/lockstep/checked_queue.hpp>
#include <shardstep/zero/detail/store/bus_link.hpp>
#include <shardstep/zero/detail/store/lent_array.hpp>
#include <shardstep/zero/detail/store/row_memory.hpp>

namespace shardstep::detail {

/// How many values pass at a time between an optimizer and a file, or are converted at a time.
inline constexpr std::size_t values_per_copy = std::size_t{1} << 18U;

/// It covers one segment of every bucket, and holds either this rank's slice of it or the whole.
/// An array of states may leave out the tensors of some groups, which must then not be asked for.
/// Collectives address it by bucket. All else addresses it by tensor, through a pointer for each.
class shard_array {
 public:
  /// Allocates the table's row for `role`, filled with zeros.
  shard_array(const array_table& table, array_role role, format type, const checked_queue& queue)
      : shard_array(table, *table.find(role), type, queue) {}

  /// `shared` is as for `row_memory`.
  shard_array(const array_table& table, const array_spec& row, format type,
              const checked_queue& queue, std::byte* shared = nullptr)
      : places_(table.places),
        spec_(row),
        covered_(table.covered_by(row)),
        type_(type),
        queue_(queue),
        tensors_(places_.model.tensors().size()) {
    if (const offload_options& offload = table.job.options.offload; on_disk() && spec_.bytes > 0) {
      file_ = std::make_unique<file_array>(offload.folder, spec_.bytes, table.windows_of(spec_),
                                           offload.direct_io, queue->memory(tier::host));
    }
    if (table.crosses_bus(spec_) && spec_.bytes > 0) {
      link_ = std::make_unique<bus_link>(queue, file_.get());
    }
    if (on_disk()) {
      return;
    }
    memory_ = {spec_, places_, queue->memory(spec_.where), shared};
    if (spec_.is_lent) {
      queue->commit(spec_.where, memory_.span());
      return;
    }
    if (places_.world_size > 1 && places_.stage.shards_states() && !is_partial()) {
      touch_own_slices(table.waves);
    }
    if (!is_one_copy()) {
      queue->commit(spec_.where, memory_.span());
    }
    for (const tensor_id tensor : places_.model.tensors()) {
      if (places_.segment_of(tensor) == spec_.kind && !held_range(tensor).empty()) {
        const std::size_t first =
            covered_.before(places_.position_in(laid_out(), {tensor, held_range(tensor)}).begin);
        tensors_[index_of(tensor)] = memory_.data() + spec_.width.bytes_for(first);
      }
    }
  }

  /// The array of weights or gradients that a row stands for: the caller's, if it has lent them.
  shard_array(const array_table& table, array_role role, format type, const checked_queue& queue,
              const engine_setup& setup)
      : shard_array(table, *table.find(role), type, queue, setup.shared) {
    if (spec_.is_lent) {
      tensors_ = role == array_role::gradients ? setup.lent->gradients : setup.lent->weights;
      transport_reach reach = transport_reach::adjacent;
      if (!setup.on_gpu() && !setup.topology->is_native &&
          host_transport_of(setup.ranks) != nullptr) {
        reach =
            setup.topology->sends_by_group ? transport_reach::strided : transport_reach::scattered;
      }
      lent_ = std::make_unique<lent_array>(places_, spec_.kind, tensors_, setup.lent->is_one_array,
                                           reach, any_span{type, memory_.span()}, queue);
    }
  }

  [[nodiscard]] format type() const { return type_; }
  [[nodiscard]] array_width width() const { return spec_.width; }
  [[nodiscard]] bool offloaded() const { return spec_.where != tier::device; }
  [[nodiscard]] bool on_disk() const { return spec_.where == tier::disk; }
  /// Null unless it is on disk and has any elements.
  [[nodiscard]] const file_array* file() const { return file_.get(); }

  /// Whether it has room only for some groups' tensors, and which of the rank's positions it has.
  [[nodiscard]] bool is_partial() const { return spec_.partial_row.has_value(); }
  [[nodiscard]] const coverage& covered() const { return covered_; }

  [[nodiscard]] bool is_lent() const { return spec_.is_lent; }

  /// Calls `queue_work` for the windows of a bucket that is held whole, in memory: one, unless the
  /// array is the caller's. The work reads and writes some ranks' stretches, on the transfer
  /// stream.
  void for_each_window(std::size_t bucket, stretches read, stretches written,
                       function_ref<void(const bucket_window&)> queue_work) const {
    if (lent_) {
      lent_->for_each_window(bucket, read, written, queue_work);
    } else if (!held(bucket).empty()) {
      queue_work({{type_, held(bucket)}, {type_, slice(bucket)}});
    }
  }

  // By bucket. Those that return memory need an array that is not on disk, partial or lent.

  [[nodiscard]] bool is_whole(std::size_t bucket) const {
    return places_.holds_whole(spec_.held, bucket);
  }

  /// Whether all of a bucket can be read where it is: this rank holds it, or the ranks share it.
  [[nodiscard]] bool is_in_reach(std::size_t bucket) const {
    return !offloaded() && places_.holds_whole(laid_out(), bucket);
  }

  /// All that this rank holds of a bucket.
  [[nodiscard]] std::span<std::byte> held(std::size_t bucket) const {
    const std::span<std::byte> mapped =
        part_of(memory_.span(), {places_.held_before(spec_.kind, laid_out(), bucket),
                                 places_.held_before(spec_.kind, laid_out(), bucket + 1)});
    return is_one_copy() ? slice_in(mapped, bucket) : mapped;
  }
  /// All that it holds of a unit.
  [[nodiscard]] std::span<std::byte> held(unit_id unit) const {
    const std::size_t bucket = places_.bucket_of(unit);
    return is_whole(bucket) ? part_of(held(bucket), places_.extent(spec_.kind, unit))
                            : held(bucket);
  }
  /// This rank's slice of a bucket: in this array, or in a buffer that has the whole bucket.
  [[nodiscard]] std::span<std::byte> slice(std::size_t bucket) const {
    return is_whole(bucket) ? slice_in(held(bucket), bucket) : held(bucket);
  }
  [[nodiscard]] std::span<std::byte> slice_in(std::span<std::byte> whole,
                                              std::size_t bucket) const {
    const std::size_t size = places_.slice(spec_.kind, bucket).size();
    return part_of(whole, {places_.rank * size, (places_.rank + 1) * size});
  }

  /// Queues a copy of this rank's slice of an offloaded bucket into its place in `whole`, which is
  /// the device's memory. The transfer stream has been made to wait for the event `free_after`.
  void load_slice(std::size_t bucket, std::span<std::byte> whole, std::size_t free_after) const {
    if (on_disk()) {
      load(places_.slice(spec_.kind, bucket), slice_in(whole, bucket), free_after);
    } else {
      link_->upload(slice(bucket), slice_in(whole, bucket), free_after);
    }
  }

  /// These queue a copy between a position in the file and the device's memory.
  void load(index_range position, std::span<std::byte> to, bus_link::free_after event = {}) const {
    link_ ? link_->read(spec_.width.bytes_of(position), to, event)
          : queue_.queue_file_work([=, this] { read_file(position, to); });
  }
  void store(index_range position, std::span<const std::byte> from) const {
    link_ ? link_->write(from, spec_.width.bytes_of(position))
          : queue_.queue_file_work([=, this] { write_file(position, from); });
  }

  /// Waits until a GPU's streams have done those.
  void await_disk() const {
    if (link_) {
      link_->await_disk();
    }
  }

  /// Through the page cache a write can fail after it has returned. This is where that shows.
  void sync() const {
    if (file_) {
      queue_.use_files([&] { file_->file().confirm_writes(); });
    }
  }

  // By tensor.

  /// The elements of a tensor that this rank holds.
  [[nodiscard]] index_range held_range(tensor_id tensor) const {
    return places_.held_piece(spec_.held, tensor).range;
  }

  /// Where a tensor starts whose bucket is in reach.
  [[nodiscard]] std::byte* start_of(tensor_id tensor) const {
    return is_one_copy()
               ? memory_.data() +
                     spec_.width.bytes_for(places_.position_in(laid_out(), {tensor, {}}).begin)
               : tensors_[index_of(tensor)];
  }

  /// Where a piece that this rank holds lies in the array.
  [[nodiscard]] index_range position(piece wanted) const {
    return covered_.stored(places_.position_in(spec_.held, wanted));
  }

  /// The bytes of a piece. Throws unless this rank holds it, in memory.
  [[nodiscard]] std::span<std::byte> bytes_at(piece wanted) const {
    const std::string& name = places_.model.tensor(wanted.tensor).name;
    if (on_disk()) {
      fail("tensor '", name,
           "' is in a file, so it has no span; update it through sharded_optimizer");
    }
    if (wanted.range.empty()) {
      return {};
    }
    const index_range held = held_range(wanted.tensor);
    if (places_.segment_of(wanted.tensor) != spec_.kind ||
        wanted.range.clipped_to(held) != wanted.range) {
      fail("rank ", places_.rank, " does not own elements [", wanted.range.begin, ", ",
           wanted.range.end, ") of tensor '", name, "'; use the partition's owned_pieces()");
    }
    const index_range bytes =
        spec_.width.bytes_of({wanted.range.begin - held.begin, wanted.range.end - held.begin});
    return {tensors_[index_of(wanted.tensor)] + bytes.begin, bytes.size()};
  }

  /// Stores whatever this rank holds of `target`. All of its bytes are given, in any memory.
  void put(piece target, std::span<const std::byte> bytes) const {
    const piece mine{target.tensor, target.range.clipped_to(held_range(target.tensor))};
    if (mine.range.empty()) {
      return;
    }
    const auto from = bytes.subspan(spec_.width.bytes_for(mine.range.begin - target.range.begin),
                                    spec_.width.bytes_for(mine.range.size()));
    if (on_disk()) {
      queue_.use_files([&] { write_file(position(mine), from); });
    } else {
      queue_->copy_now(from, bytes_at(mine));
    }
  }

  /// Copies a piece that this rank holds to any memory.
  void get(piece source, std::span<std::byte> to) const {
    if (!on_disk()) {
      queue_->copy_now(bytes_at(source), to);
    } else if (!to.empty()) {
      queue_.use_files([&] { read_file(position(source), to); });
    }
  }

  /// As `put` and `get`, from and to fp32, for an array of float, bf16 or fp16.
  void write(piece target, std::span<const float> values) const {
    if (type_ == format::fp32) {
      put(target, as_bytes(values));
      return;
    }
    in_chunks(target, [&](piece part, std::size_t skipped, any_span staged) {
      queue_->narrow(values.subspan(skipped, staged.size()), staged);
      put(part, staged.bytes);
    });
  }
  void read(piece source, std::span<float> values) const {
    if (type_ == format::fp32) {
      get(source, as_writable_bytes(values));
      return;
    }
    in_chunks(source, [&](piece part, std::size_t skipped, any_span staged) {
      get(part, staged.bytes);
      queue_->widen(staged, values.subspan(skipped, staged.size()));
    });
  }

 private:
  [[nodiscard]] bool is_one_copy() const { return spec_.shared == sharing::one_copy; }
  /// What `memory_` has room for.
  [[nodiscard]] residency laid_out() const {
    return is_one_copy() ? residency::everything : spec_.held;
  }

  /// A file's window is reused as soon as a copy returns, so these wait for each one.
  void read_file(index_range position, std::span<std::byte> to) const {
    file_->copy_out(spec_.width.bytes_of(position), to,
                    [&](auto... ends) { queue_->copy_now(ends...); });
  }
  void write_file(index_range position, std::span<const std::byte> from) const {
    file_->copy_in(from, spec_.width.bytes_of(position),
                   [&](auto... ends) { queue_->copy_now(ends...); });
  }

  [[nodiscard]] std::span<std::byte> part_of(std::span<std::byte> array,
                                             index_range elements) const {
    const index_range bytes = spec_.width.bytes_of(elements);
    return array.subspan(bytes.begin, bytes.size());
  }

  void touch_own_slices(const std::vector<index_range>& waves) const {
    for (const index_range wave : waves) {
      span_list<std::byte> slices;
      for (std::size_t bucket = wave.begin; bucket < wave.end; ++bucket) {
        slices.push_back(slice(bucket));
      }
      queue_->first_touch(slices);
    }
  }

  /// Visits what is held of `whole` in bounded parts, each with its offset and host memory for it.
  void in_chunks(piece whole, function_ref<void(piece, std::size_t, any_span)> visit) const {
    const index_range held = whole.range.clipped_to(held_range(whole.tensor));
    std::vector<std::byte> staged(spec_.width.bytes_for(std::min(held.size(), values_per_copy)));
    for_each_chunk(held, values_per_copy, [&](index_range part) {
      visit({whole.tensor, part}, part.begin - whole.range.begin,
            any_span{type_, staged}.subspan(0, part.size()));
    });
  }

  const placement& places_;
  array_spec spec_;
  coverage covered_;
  format type_;
  const checked_queue& queue_;
  std::unique_ptr<file_array> file_;
  row_memory memory_;
  /// It is destroyed first, which waits for its copies.
  std::unique_ptr<bus_link> link_;
  std::unique_ptr<lent_array> lent_;
  /// The first element that this rank holds of each tensor, or null.
  std::vector<std::byte*> tensors_;
};

}  // namespace shardstep::detail
