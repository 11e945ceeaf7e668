#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/core/array_width.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/detail/file/file_array.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/zero/array_sizes.hpp>
#include <shardstep/zero/partition.hpp>
#include <shardstep/zero/side_queue.hpp>
#include <shardstep/zero/team.hpp>

namespace shardstep::detail {

/// It builds its containers on one team.
template <element_type Working, element_type Gradient, compute_device Device>
class optimizer_core;

/// It gives checkpoints the containers' arrays.
template <class Core>
class state_of_core;

/// How many values pass at a time between an optimizer and a file, or are recoded at a time.
inline constexpr std::size_t values_per_copy = std::size_t{1} << 18U;

/// The elements [first, first + count) of a tensor, which must have them.
inline piece checked_piece(const layout& model, tensor_id tensor, std::size_t first,
                           std::size_t count) {
  const tensor_spec& spec = model.tensor(tensor);
  if (first > spec.size() || count > spec.size() - first) {
    fail(count, " elements from index ", first, " do not fit in tensor '", spec.name, "' of ",
         spec.size());
  }
  return {tensor, {first, first + count}};
}

inline std::uint64_t checksum(index_range range, std::size_t also = 0) {
  const std::array words{range.begin, range.end, also};
  return checksum(as_bytes(std::span{words}));
}

/// One array over one segment of every bucket, of which it holds either this rank's slice or the
/// whole, in memory or in a file. The padding of gradients and states is zero and stays so.
class shard_array {
 public:
  template <class Device>
  shard_array(team members, segment kind, holding held, array_width width,
              const side_queue<Device>& queue, tier where, const offload_options& offload)
      : team_(std::move(members)),
        kind_(kind),
        holding_(held),
        width_(width),
        on_gpu_(side_queue<Device>::has_host_tier),
        where_(is_offloaded(where, on_gpu_) ? where : tier::device) {
    const std::size_t size = width.bytes_for(held_elements(places(), kind, held));
    if (on_disk()) {
      if (size > 0) {
        file_ = std::make_unique<file_array>(offload.folder, size, offload.direct_io,
                                             queue.memory(tier::host));
      }
      return;
    }
    elements_ = {size, queue.memory(where_)};
    if constexpr (!side_queue<Device>::has_host_tier) {
      // The pages that this rank updates go first, each to the thread that will update it.
      if (team_.size() > 1 && team_.split().stage().shards_states()) {
        for (const index_range wave : places().waves()) {
          backend<Device>::zero(queue.main(), slices_in(wave));
        }
      }
    }
    if (offloaded()) {
      backend<cpu<isa::scalar>>::zero({}, elements_.span());
    } else {
      backend<Device>::zero(queue.main(), elements_.span());
    }
  }

  /// Whether all of a bucket is here, as it is at any stage when there is one rank.
  [[nodiscard]] bool is_whole(std::size_t bucket) const {
    return holds_whole(places(), holding_, bucket);
  }
  [[nodiscard]] bool offloaded() const { return where_ != tier::device; }
  [[nodiscard]] bool on_disk() const { return where_ == tier::disk; }
  [[nodiscard]] const scratch_file* file() const { return file_ ? &file_->file() : nullptr; }

  [[nodiscard]] array_width width() const { return width_; }

  [[nodiscard]] memory_plan memory(purpose use) const {
    memory_plan plan = buffers_in(tier::host, on_gpu_, file_ ? file_->buffer_bytes() : 0);
    part_of(plan, where_, on_gpu_).*use = file_ ? file()->bytes() : elements_.bytes();
    return plan;
  }

  /// All that is held of a bucket, and of a unit.
  [[nodiscard]] std::span<std::byte> held_bytes(std::size_t bucket) {
    return part_of_array(elements_.span(), {held_before(places(), kind_, holding_, bucket),
                                            held_before(places(), kind_, holding_, bucket + 1)});
  }
  [[nodiscard]] std::span<std::byte> bytes_of(unit_id unit) {
    const std::size_t bucket = places().bucket_of(unit);
    return is_whole(bucket) ? part_of_array(held_bytes(bucket), places().extent(kind_, unit))
                            : held_bytes(bucket);
  }

  /// This rank's slice of a bucket.
  [[nodiscard]] std::span<std::byte> slice_bytes(std::size_t bucket) {
    return is_whole(bucket) ? own_part_of(held_bytes(bucket), bucket) : held_bytes(bucket);
  }

  /// The indices of `tensor` that are held.
  [[nodiscard]] index_range held_range(tensor_id tensor) const {
    return is_whole(places().bucket_of(tensor))
               ? index_range{0, team_.model().tensor(tensor).size()}
               : team_.split().slice_of(tensor, team_.split().rank());
  }

  /// Where a piece, which must be held, lies in the array.
  [[nodiscard]] index_range position(piece wanted) const {
    if (wanted.range.empty()) {
      return {};
    }
    if (places().segment_of(wanted.tensor) != kind_ ||
        wanted.range.clipped_to(held_range(wanted.tensor)) != wanted.range) {
      fail("rank ", own_rank(), " does not own elements [", wanted.range.begin, ", ",
           wanted.range.end, ") of tensor '", team_.model().tensor(wanted.tensor).name,
           "'; use the partition's owned_pieces()");
    }
    return position_in(places(), holding_, wanted, team_.split().rank());
  }

  /// Its memory.
  [[nodiscard]] std::span<std::byte> bytes_at(piece wanted) {
    if (on_disk()) {
      fail("tensor '", team_.model().tensor(wanted.tensor).name,
           "' is in a file, so it has no span; update it through sharded_optimizer");
    }
    return part_of_array(elements_.span(), position(wanted));
  }

  /// Queue a copy between a `position` in the file and the device's memory.
  template <class Queue>
  void load_bytes(const Queue& queue, index_range position, std::span<std::byte> to) const {
    team_.queue_file_work(queue, [to, bytes = width_.bytes_of(position), file = file_.get(),
                                  copy = queue.copier()] { file->copy_out(bytes, to, copy); });
  }
  template <class Queue>
  void store_bytes(const Queue& queue, index_range position,
                   std::span<const std::byte> from) const {
    team_.queue_file_work(queue, [from, bytes = width_.bytes_of(position), file = file_.get(),
                                  copy = queue.copier()] { file->copy_in(from, bytes, copy); });
  }

  /// Queues work that fills `whole`, which may be `held_bytes(bucket)`, with every rank's slice of
  /// a bucket. Collective.
  template <class Queue>
  void gather_bytes(const Queue& queue, cargo kind, std::size_t bucket,
                    std::span<std::byte> whole) {
    const index_range own = places().slice(kind_, bucket);
    if (own.empty()) {
      return;
    }
    const std::span<std::byte> in_place = own_part_of(whole, bucket);
    if (on_disk()) {
      load_bytes(queue, own, in_place);
    } else if constexpr (Queue::has_host_tier) {
      if (offloaded()) {
        queue.copy(std::span<const std::byte>{slice_bytes(bucket)}, in_place);
      }
    }
    if (team_.size() > 1) {
      const std::span<const std::byte> mine = offloaded() ? in_place : slice_bytes(bucket);
      team_.transfer(queue, kind, mine.size(),
                     [ranks = queue.ranks(), mine, whole] { ranks.all_gather(mine, whole); });
    }
  }

  /// In those of `buckets` that are held whole, queues work that replaces the other ranks' slices
  /// with their own copies. Collective.
  template <class Queue>
  void synchronize(const Queue& queue, index_range buckets) {
    for (std::size_t bucket = buckets.begin; bucket < buckets.end && team_.size() > 1; ++bucket) {
      if (is_whole(bucket) && !offloaded()) {
        gather_bytes(queue, &traffic_counters::weight_bytes, bucket, held_bytes(bucket));
      }
    }
  }

  /// Stores whatever is held of `target`, whose bytes are all given, in host memory.
  template <class Queue>
  void put(const Queue& queue, piece target, std::span<const std::byte> bytes) {
    const piece mine{target.tensor, target.range.clipped_to(held_range(target.tensor))};
    if (mine.range.empty()) {
      return;
    }
    const auto from = bytes.subspan(width_.bytes_for(mine.range.begin - target.range.begin),
                                    width_.bytes_for(mine.range.size()));
    if (on_disk()) {
      team_.use_files(
          [&] { file_->copy_in(from, width_.bytes_of(position(mine)), copy_on_host{}); });
    } else {
      queue.copy_now(from, bytes_at(mine));
    }
  }

  /// Fetches the bytes of `source`, which must be held.
  template <class Queue>
  void get(const Queue& queue, piece source, std::span<std::byte> to) {
    if (on_disk()) {
      team_.use_files(
          [&] { file_->copy_out(width_.bytes_of(position(source)), to, copy_on_host{}); });
    } else {
      queue.copy_now(bytes_at(source), to);
    }
  }

  /// The same two for an array of `T`, from and to full-precision values.
  template <class T, class Queue>
  void write_as(const Queue& queue, piece target, std::span<const float> values) {
    const piece mine{target.tensor, target.range.clipped_to(held_range(target.tensor))};
    if (mine.range.empty()) {
      return;
    }
    const auto from = values.subspan(mine.range.begin - target.range.begin, mine.range.size());
    if (!on_disk()) {
      queue.upload(from, bytes_as<T>(bytes_at(mine)));
      return;
    }
    team_.use_files([&] {
      std::vector<T> stored(from.size());
      convert_on_host(from, std::span{stored});
      file_->copy_in(as_bytes(std::span{stored}), width().bytes_of(position(mine)),
                     [](auto part, auto to) { std::ranges::copy(part, to.begin()); });
    });
  }

  template <class T, class Queue>
  void download_as(const Queue& queue, piece source, std::span<float> values) {
    if (!on_disk()) {
      queue.download(std::span<const T>{bytes_as<T>(bytes_at(source))}, values);
    } else if (!values.empty()) {
      team_.use_files([&] {
        std::vector<T> stored(values.size());
        file_->copy_out(width().bytes_of(position(source)), as_writable_bytes(std::span{stored}),
                        [](auto part, auto to) { std::ranges::copy(part, to.begin()); });
        convert_on_host(std::span<const T>{stored}, values);
      });
    }
  }

  /// Gives every rank the values of `source`, each from the rank whose slice has it, which calls
  /// `download(piece, values)`. Collective.
  template <class Queue, class Download>
  void read(const Queue& queue, piece source, std::span<float> values, Download download) {
    queue.follow_main();
    if (is_whole(places().bucket_of(source.tensor))) {
      download(source, values);
      return;
    }
    const communicator_ref hosts = team_.ranks();
    for (int owner = 0; owner < hosts.size(); ++owner) {
      const index_range range =
          source.range.clipped_to(team_.split().slice_of(source.tensor, owner));
      if (range.empty()) {
        continue;
      }
      const std::span<float> to = values.subspan(range.begin - source.range.begin, range.size());
      team_.communicate([&] {
        if (owner == hosts.rank()) {
          download(piece{source.tensor, range}, to);
        }
        hosts.broadcast(as_writable_bytes(to), owner);
      });
    }
    if (on_disk()) {
      team_.require_sound_files();
    }
  }

 private:
  template <class From, class To>
  static void convert_on_host(std::span<const From> from, std::span<To> to) {
    const default_float_environment mode;
    std::transform(from.begin(), from.end(), to.begin(),
                   [](From value) { return static_cast<To>(value); });
  }

  [[nodiscard]] const placement& places() const { return team_.places(); }
  [[nodiscard]] std::size_t own_rank() const {
    return static_cast<std::size_t>(team_.split().rank());
  }

  [[nodiscard]] std::span<std::byte> part_of_array(std::span<std::byte> array,
                                                   index_range elements) const {
    const index_range bytes = width_.bytes_of(elements);
    return array.subspan(bytes.begin, bytes.size());
  }
  [[nodiscard]] std::span<std::byte> own_part_of(std::span<std::byte> whole,
                                                 std::size_t bucket) const {
    const std::size_t size = places().slice(kind_, bucket).size();
    return part_of_array(whole, {own_rank() * size, (own_rank() + 1) * size});
  }

  [[nodiscard]] span_list<std::byte> slices_in(index_range buckets) {
    span_list<std::byte> slices;
    for (std::size_t bucket = buckets.begin; bucket < buckets.end; ++bucket) {
      slices.push_back(slice_bytes(bucket));
    }
    return slices;
  }

  team team_;
  segment kind_;
  holding holding_;
  array_width width_;
  bool on_gpu_;
  tier where_;
  std::unique_ptr<file_array> file_;
  allocation<std::byte> elements_;
};

}  // namespace shardstep::detail
