#pragma once

// Every array and buffer of a rank, listed once. The plan is the sum of this table, and the engine
// allocates from it, so the two cannot drift apart. This is arithmetic only.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <shardstep/cpu/cache.hpp>
#include <shardstep/detail/file/file_array.hpp>
#include <shardstep/detail/file/file_ring.hpp>
#include <shardstep/zero/detail/geometry/formats.hpp>
#include <shardstep/zero/detail/geometry/muon_buffers.hpp>
#include <shardstep/zero/detail/geometry/option_checks.hpp>
#include <shardstep/zero/detail/geometry/placement.hpp>
#include <shardstep/zero/detail/geometry/state_rows.hpp>
#include <shardstep/zero/detail/geometry/unit_buffers.hpp>
#include <shardstep/zero/partition.hpp>
#include <shardstep/zero/reports.hpp>

namespace shardstep::detail {

enum class array_role : std::uint8_t {
  // Arrays over the model.
  weights,  // These three are in the order of `segment`.
  frozen_weights,
  frozen_fp32_weights,
  gradients,
  master,        // master weights or remainders
  host_weights,  // the CPU's copy of working weights that it updates for a GPU
  state,
  ema,
  stashed_weights,  // working weights that have no master, while the EMA takes their place

  // Buffers.
  gathered_units,
  open_gradients,
  received_gradients,
  staged_gradients,  // one slice on its way from or to a file
  muon_buffers,
  file_ring,
  downloaded_gradients,  // gradients on their way to the CPU's update
  upload_ring,           // and weights on their way back
  snapshot               // what a save in the background has yet to write
};

/// Whether a row lies in the memory that all ranks map, for the in-place exchange.
enum class sharing : std::uint8_t {
  none,
  /// Each rank has its own, which the others can read.
  readable,
  /// There is one whole array for all ranks. Each holds, and alone writes, its own slices.
  one_copy
};

struct array_spec {
  array_role role;
  /// `tier::host` only where that is other memory than the device's.
  tier where;
  std::size_t bytes;
  /// These three describe an array over the model.
  array_width width{};
  segment kind = segment::trained;
  residency held = residency::own_slices;
  sharing shared = sharing::none;
  /// Where a shared row starts in that memory, and the distance between two ranks' parts of it.
  std::size_t offset = 0;
  std::size_t stride = 0;
  /// Its number among the `state_rows`, if it has room only for some groups' tensors.
  std::optional<std::size_t> partial_row{};
  /// Whether the caller has the array. The row's bytes are then only a buffer to pack it in.
  bool is_lent = false;

  /// A rank's own part of a row that is `readable`.
  [[nodiscard]] index_range part_of(std::size_t rank) const {
    return {offset + (rank * stride), offset + ((rank + 1) * stride)};
  }
};

/// Three chunks are under way between a GPU and the CPU's update: down, being updated, and up.
inline constexpr std::size_t bus_ring_depth = 3;

class array_table {
 public:
  /// It borrows `described` and `shape`, whose offload settings have been checked.
  array_table(const partition& described, const job_shape& shape, stores held)
      : split(described), places(placement_of(split)), job(shape), states(places, job) {
    cut_waves();
    if (includes(held, stores::weights)) {
      add_weights();
    }
    if (includes(held, stores::gradients)) {
      add_gradients();
    }
    if (includes(held, stores::states)) {
      add_states();
    }
    if (held == stores::all && places.model.trainable_parameters() > 0) {
      add_ema();
      if (orthogonalizes(job)) {
        add_buffer(array_role::muon_buffers, muon_buffers(places.model, job).bytes);
      }
      add_update_rings();
      add_snapshot();
    }
  }

  /// The first row with this role, or null. The `states` follow each other.
  [[nodiscard]] const array_spec* find(array_role role) const {
    const auto row = std::ranges::find(rows_, role, &array_spec::role);
    return row == rows_.end() ? nullptr : &*row;
  }

  [[nodiscard]] std::size_t bytes(array_role role) const { return find(role)->bytes; }

  /// Which of the rank's positions a row has room for.
  [[nodiscard]] coverage covered_by(const array_spec& row) const {
    return row.partial_row ? states.covered(*row.partial_row, row.held, granule_of(row))
                           : coverage{};
  }

  /// How much of the states, and of whatever is sharded as they are, a rank holds.
  [[nodiscard]] residency states_held() const {
    return job.stage.shards_states() ? residency::own_slices : residency::everything;
  }

  /// Whether the passes copy a row between the GPU and where it is offloaded to.
  [[nodiscard]] bool crosses_bus(const array_spec& row) const {
    return job.on_gpu && row.where != tier::device && row.role <= array_role::gradients;
  }
  /// The windows of a row in a file. A GPU's reads run ahead on a ring of them.
  [[nodiscard]] std::size_t windows_of(const array_spec& row) const {
    return crosses_bus(row) ? 4 : 1;
  }

  [[nodiscard]] memory_plan plan() const {
    memory_plan sum;
    memory_use& host = job.on_gpu ? sum.pinned : sum.host;
    for (const array_spec& row : rows_) {
      if (row.where == tier::disk) {
        purpose_of(row.role, sum.disk) += file_array::file_bytes(row.bytes);
        host.buffers += file_array::buffer_bytes(row.bytes, windows_of(row));
      } else {
        memory_use& use = job.on_gpu && row.where == tier::device ? sum.device : host;
        (row.is_lent ? use.buffers : purpose_of(row.role, use)) += row.bytes;
      }
      sum.shared += row.shared == sharing::none ? 0 : row.bytes;
    }
    return sum;
  }

  /// What this rank writes of the shared memory, and so reserves.
  [[nodiscard]] std::vector<index_range> own_shared_parts() const {
    std::vector<index_range> parts;
    for (const array_spec& row : rows_) {
      if (row.shared == sharing::readable) {
        parts.push_back(row.part_of(places.rank));
      }
      for (std::size_t bucket = 0; row.shared == sharing::one_copy && bucket < places.buckets();
           ++bucket) {
        const index_range slice = row.width.bytes_of(places.slice(row.kind, bucket));
        const std::size_t first =
            row.offset + (slice.begin * places.world_size) + (places.rank * slice.size());
        parts.push_back({first, first + slice.size()});
      }
    }
    return parts;
  }

  [[nodiscard]] std::size_t wave_of(tensor_id tensor) const {
    const std::size_t bucket = places.bucket_of(tensor);
    return static_cast<std::size_t>(
        std::ranges::partition_point(waves, [&](index_range wave) { return wave.end <= bucket; }) -
        waves.begin());
  }

  const partition& split;
  const placement& places;
  const job_shape& job;
  state_rows states;

  /// Whether the ranks use the in-place exchange, and whether they then have one copy of the
  /// working weights. They cannot at stage 0, where each updates all of them.
  bool in_place = exchanges_in_place(job);
  bool shares_weights =
      in_place && job.stage.shards_states() && job.options.offload.weights != tier::disk;
  /// Whether a reduction ends before the next gradients are opened. One in place is work for the
  /// caller's own cores, with no wait to hide, and is quickest while its gradients are in cache.
  bool reduces_promptly = in_place && job.options.offload.gradients != tier::disk;
  /// The size of the memory that all ranks map.
  std::size_t shared_bytes = 0;
  /// A wave is a run of buckets that are updated together, and then sent while the next is updated.
  std::vector<index_range> waves;
  /// Whether the last wave is updated first. That is the order in which a backward pass sends
  /// gradients to the host. It must be the same on all ranks, which may differ in what they offload
  /// to host memory.
  bool updates_backwards = job.on_gpu && job.options.offload.states != tier::disk;
  /// Whether gradients go to the host during the backward pass, which takes room for all of them.
  bool downloads_early = downloads_gradients_early(job);

  /// The buffers that hold gathered units, and how many units are fetched ahead of the caller.
  unit_buffers gather_buffers;
  std::size_t prefetch_depth = 0;
  /// A unit with more elements than this is never fetched ahead.
  std::size_t largest_prefetched = 0;
  /// Whether the backward pass writes straight into the sums of a bucket that is held whole. The
  /// gradients of every other unit are opened in one of `gradient_buffers`.
  bool opens_sums = false;
  unit_buffers gradient_buffers;
  /// How many of their pool are beyond `max_open_gradients`.
  std::size_t spare_buffers = 0;
  /// How many elements this rank updates, padding included, and how many at a time if offloaded.
  std::size_t owned_elements = 0;
  std::size_t update_chunk = 0;

 private:
  static residency held_if(bool sharded) {
    return sharded ? residency::own_slices_and_resident : residency::everything;
  }

  static std::size_t& purpose_of(array_role role, memory_use& use) {
    if (role <= array_role::gradients) {
      return role == array_role::gradients ? use.gradients : use.weights;
    }
    return role <= array_role::stashed_weights ? use.states : use.buffers;
  }

  void add_array(array_role role, tier where, array_width width, residency held,
                 segment kind = segment::trained) {
    rows_.push_back({role, is_offloaded(where, job.on_gpu) ? where : tier::device,
                     width.bytes_for(places.held_before(kind, held, places.buckets())), width, kind,
                     held});
  }

  /// An offloaded update's buffers are in host memory, and the others on the device.
  void add_buffer(array_role role, std::size_t size) {
    rows_.push_back({role, role >= array_role::file_ring ? tier::host : tier::device, size});
  }

  /// Puts the row that was added last in the shared memory.
  void share_last(sharing how) {
    array_spec& row = rows_.back();
    row.shared = how;
    row.offset = shared_bytes;
    // A reduction reads all ranks' parts side by side.
    row.stride = row.bytes + (how == sharing::readable && row.bytes > 0 ? stagger_step : 0);
    shared_bytes += places.world_size * row.stride;
  }

  /// Leaves the row that was added last to the caller. On a CPU its buffer stays in cache.
  void lend_last() {
    array_spec& row = rows_.back();
    std::size_t longest = 0;
    for (std::size_t bucket = 0; bucket < places.buckets() && job.ranks > 1; ++bucket) {
      longest = std::max(longest, places.slice(row.kind, bucket).size());
    }
    const std::size_t share = std::max(
        (std::size_t{job.on_gpu ? 32U : 1U} << 20U) / places.world_size, std::size_t{1} << 18U);
    row.bytes = places.world_size * std::min(row.width.bytes_for(longest),
                                             round_up(share, row.width.bytes_for(block_size)));
    row.is_lent = true;
  }

  void cut_waves() {
    const bool sends_weights = places.world_size > 1 && job.stage.shards_states() &&
                               !job.stage.shards_weights() && !shares_weights;
    std::size_t first = 0;
    std::size_t size = 0;
    for (std::size_t end = 1; end <= places.buckets(); ++end) {
      size += places.slice(segment::trained, end - 1).size();
      if (end == places.buckets() ||
          (sends_weights && size > 0 && size >= places.options.update_wave)) {
        waves.push_back({std::exchange(first, end), end});
        size = 0;
      }
    }
  }

  void add_weights() {
    const residency held =
        shares_weights ? residency::own_slices : held_if(job.stage.shards_weights());
    for (const segment kind : all_segments) {
      add_array(static_cast<array_role>(kind), offload_.weights,
                {kind == segment::frozen_fp32 ? sizeof(float) : job.bytes.weight}, held, kind);
      if (shares_weights) {
        share_last(sharing::one_copy);
      } else if (options_.buffers) {
        lend_last();
      }
    }
    if (job.bytes.master > 0) {
      add_array(array_role::master, offload_.states, {job.bytes.master}, states_held());
    }
    // Without a master, a step reads the working weights. If the CPU steps while they stay on the
    // GPU, it needs a copy of them.
    if (!has_master(job.bytes) && job.on_gpu && offload_.weights == tier::device &&
        offload_.states != tier::device) {
      add_array(array_role::host_weights, offload_.states, {job.bytes.weight}, states_held());
    }
    size_gather_buffers(held);
    add_buffer(array_role::gathered_units, job.bytes.weight * gather_buffers.elements());
  }

  /// The pool has a buffer for each of the caller's handles, and one for each unit that is fetched
  /// ahead.
  void size_gather_buffers(residency held) {
    constexpr std::size_t deepest_prefetch = 16;
    const std::size_t handles = checked_count("max_gathered_units", options_.max_gathered_units);
    std::vector<std::size_t> sizes;
    for (const unit_id unit : places.model.units()) {
      const bool is_fetched = is_offloaded(offload_.weights, job.on_gpu) ||
                              options_.poison_released ||
                              !(shares_weights || places.holds_whole(held, places.bucket_of(unit)));
      sizes.push_back(is_fetched ? places.gathered_size(unit) : 0);
    }
    if (options_.poison_released) {
      // Nothing is kept or fetched ahead, and a spare buffer is always left to hold the poison.
      gather_buffers = {sizes, 0};
      gather_buffers.add(handles + 1, gather_buffers.largest_pooled());
      return;
    }
    gather_buffers = {sizes, handles + (options_.overlap ? 1 : 0)};
    const std::size_t pooled_size = gather_buffers.largest_pooled();
    gather_buffers.add(pooled_size > 0 ? handles : 0, pooled_size);

    std::erase(sizes, 0);
    largest_prefetched = options_.prefetch_bytes.value_or(SIZE_MAX) / job.bytes.weight;
    const auto largest_up_to = [&](std::size_t limit) {
      std::size_t largest = 0;
      for (const std::size_t size : sizes) {
        largest = std::max(largest, size <= limit ? size : 0);
      }
      return largest;
    };
    const std::size_t ahead_size = largest_up_to(std::min(largest_prefetched, pooled_size));
    const std::size_t typical = ahead_size > 0 ? ahead_size : largest_up_to(largest_prefetched);
    if (options_.overlap && sizes.size() > 1 && typical > 0) {
      prefetch_depth =
          options_.prefetch_bytes
              ? std::min({largest_prefetched / typical, sizes.size(), deepest_prefetch})
              : 1;
      gather_buffers.add(ahead_size > 0 ? prefetch_depth : 0, ahead_size);
    }
  }

  void add_gradients() {
    const bool accumulates = checked_count("max_micro_batches", options_.max_micro_batches) > 1;
    const bool on_disk = offload_.gradients == tier::disk;
    const std::size_t sum_width = accumulates ? sizeof(float) : job.bytes.gradient;
    const residency held = held_if(job.stage.shards_gradients());
    add_array(array_role::gradients, offload_.gradients, {sum_width}, held);
    const bool sums_locally =
        !job.stage.shards_gradients() || !places.slice(segment::trained, resident_bucket).empty();
    if (in_place && sums_locally) {
      share_last(sharing::readable);
    } else if (options_.buffers) {
      lend_last();
    }

    opens_sums = !accumulates && !on_disk && (!options_.poison_released || options_.buffers);
    std::vector<std::size_t> sizes;
    for (const unit_id unit : places.model.units()) {
      const bool needs_none = opens_sums && places.holds_whole(held, places.bucket_of(unit));
      sizes.push_back(needs_none ? 0 : places.extent(segment::trained, unit).size());
    }
    // With overlap there is a spare, so that one is filled while another is still being sent.
    const bool leaves = job.stage.shards_gradients() && (places.world_size > 1 || on_disk);
    spare_buffers = options_.overlap && leaves && !reduces_promptly ? 1 : 0;
    const std::size_t pool =
        std::min(checked_count("max_open_gradients", options_.max_open_gradients) + spare_buffers,
                 sizes.size());
    gradient_buffers = {sizes, pool};
    gradient_buffers.add(pool, gradient_buffers.largest_pooled());
    add_buffer(array_role::open_gradients, job.bytes.gradient * gradient_buffers.elements());
    if (in_place && job.stage.shards_gradients()) {
      share_last(sharing::readable);
    }
    add_reduction_buffers(held, sum_width);
  }

  /// A bucket that is held whole travels as its sums, and any other as the caller's gradients.
  void add_reduction_buffers(residency held, std::size_t sum_width) {
    const bool on_disk = offload_.gradients == tier::disk;
    std::size_t largest_slice = 0;
    std::size_t largest_message = 0;
    std::size_t block_bytes = 0;
    for (std::size_t bucket = 0; bucket < places.buckets(); ++bucket) {
      const std::size_t size = places.slice(segment::trained, bucket).size();
      const std::size_t width = places.holds_whole(held, bucket) ? sum_width : job.bytes.gradient;
      largest_slice = std::max(largest_slice, size);
      largest_message = std::max(largest_message, size * width);
      block_bytes = std::max(block_bytes, size > 0 ? block_size * width : 1);
    }
    add_buffer(array_role::received_gradients, receive_buffer_bytes(largest_message, block_bytes));
    add_buffer(array_role::staged_gradients, on_disk ? sum_width * largest_slice : 0);
  }

  /// A reduction goes in rounds that fill this buffer. By default each rank's share of a round is
  /// long enough to hide a network's latency, and a GPU's round the launches of its kernels.
  [[nodiscard]] std::size_t receive_buffer_bytes(std::size_t largest_message,
                                                 std::size_t block_bytes) const {
    const auto ranks = static_cast<std::size_t>(job.ranks);
    const bool is_native = options_.reduction == reduction_method::native;
    const bool has_replicas = ranks > places.world_size;
    if (ranks == 1 || in_place) {
      return 0;
    }
    const std::size_t limit =
        options_.reduce_buffer_bytes != automatic_size
            ? options_.reduce_buffer_bytes
            : std::max(std::size_t{job.on_gpu ? 32U : 4U} << 20U, places.world_size << 18U);
    // However small the limit, a round takes at least a block from each rank.
    const std::size_t blocks = std::max<std::size_t>(limit / places.world_size / block_bytes, 1);
    const std::size_t bytes = places.world_size * std::min(largest_message, blocks * block_bytes);
    // These two stage their input in the buffer as well, perhaps in fp32.
    return is_native || has_replicas ? std::max(bytes, 2 * ranks * block_size * sizeof(float))
                                     : bytes;
  }

  /// In a file, a chunk of the update must start on an aligned byte.
  static std::size_t granule_of(const array_spec& row) {
    return row.where == tier::disk ? file_ring::granule_of(row.width) : block_size;
  }

  void add_states() {
    for (std::size_t k = 0; k < states.size(); ++k) {
      add_array(array_role::state, offload_.states, states.width(k), states_held());
      if (array_spec& row = rows_.back(); states.is_partial(k)) {
        row.partial_row = k;
        row.bytes = row.width.bytes_for(states.most_covered(k, row.held, granule_of(row)));
      }
    }
  }

  void add_ema() {
    if (options_.ema_decay) {
      check_fraction("the optimizer", "ema_decay", *options_.ema_decay);
      add_array(array_role::ema, offload_.states, {sizeof(float)}, states_held());
      if (!has_master(job.bytes)) {
        add_array(array_role::stashed_weights, offload_.states, {job.bytes.weight}, states_held());
      }
    }
  }

  /// An offloaded update goes a chunk at a time, through rings of buffers in host memory.
  void add_update_rings() {
    owned_elements = places.held_before(segment::trained, states_held(), places.buckets());
    update_chunk =
        round_up(std::min(std::max(owned_elements, block_size), offload_.chunk_size), block_size);
    if (offload_.states == tier::disk) {
      const auto is_streamed = [](const array_spec& row) {
        return row.where == tier::disk && row.kind == segment::trained &&
               row.role != array_role::stashed_weights;
      };
      std::size_t granule = file_ring::granule_of({sizeof(bf16)});
      for (const array_spec& row : rows_) {
        granule = std::max(granule, is_streamed(row) ? granule_of(row) : 0);
      }
      update_chunk = file_ring::chunk_size_for(owned_elements, offload_.file_chunk_size, granule);
      std::size_t chunk_bytes = 0;
      for (const array_spec& row : rows_) {
        chunk_bytes += is_streamed(row) ? row.width.bytes_for(update_chunk) : 0;
      }
      add_buffer(array_role::file_ring,
                 file_ring::footprint(owned_elements, update_chunk, chunk_bytes));
    }
    if (job.on_gpu && offload_.states != tier::device) {
      const std::size_t ring = std::min(owned_elements, bus_ring_depth * update_chunk);
      const bool downloads = offload_.gradients == tier::device;
      const bool uploads = offload_.weights == tier::device && has_master(job.bytes);
      add_buffer(array_role::downloaded_gradients,
                 downloads ? find(array_role::gradients)
                                 ->width.bytes_for(downloads_early ? owned_elements : ring)
                           : 0);
      add_buffer(array_role::upload_ring, uploads ? job.bytes.weight * ring : 0);
    }
  }

  /// It has room for this rank's slices of every array that a step changes and a checkpoint holds.
  void add_snapshot() {
    if (!options_.snapshot_buffer) {
      return;
    }
    const std::size_t own =
        places.held_before(segment::trained, residency::own_slices, places.buckets());
    std::size_t bytes = has_master(job.bytes) ? 0 : own * job.bytes.weight;
    for (const array_spec& row : rows_) {
      if (row.role == array_role::master || row.role == array_role::state ||
          row.role == array_role::ema) {
        bytes += std::min(row.bytes, row.width.bytes_for(own));
      }
    }
    add_buffer(array_role::snapshot, bytes);
  }

  const zero_options& options_ = job.options;
  const offload_options& offload_ = job.options.offload;
  std::vector<array_spec> rows_;
};

}  // namespace shardstep::detail
