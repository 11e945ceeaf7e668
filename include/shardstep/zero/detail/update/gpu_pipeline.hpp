#pragma once

// ZeRO-Offload. States and master weights stay in host memory or files, and the CPU updates them a
// chunk at a time, while the GPU's streams work on other chunks:
//
//   download stream   gradients of later chunks, in their stored type
//   CPU               update of chunk c
//   upload stream     working weights of chunk c - 1
//   weights' stream   gather of the waves that have been uploaded
//
// Where the host has room for all gradients, each chunk goes down as soon as the backward pass has
// completed it. Otherwise they pass through a ring during the step. Weights that have a master are
// written to a ring too. Others are updated in the host's own copy, and uploaded from there.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/update/owned_pieces.hpp>
#include <shardstep/zero/detail/update/update_order.hpp>

namespace shardstep::detail {

/// Chunks are numbered by their turns in the `update_order`.
class gpu_pipeline {
 public:
  /// Points the GPU's arrays in `chunks` at host memory, and notes the copies that this takes.
  gpu_pipeline(const owned_pieces& owned, const array_table& table, const update_order& order,
               const transfer_queue& beside, std::vector<piece_list>& chunks)
      : order_(order),
        downloads_(beside, table.bytes(array_role::downloaded_gradients), chunks.size(),
                   table.downloads_early ? chunks.size() : bus_ring_depth),
        uploads_(beside, table.bytes(array_role::upload_ring), chunks.size(), bus_ring_depth),
        progress_(chunks.size()),
        downloads_early_(table.downloads_early),
        are_weights_offloaded_(table.crosses_bus(*table.find(array_role::weights))) {
    const bool has_copy = table.find(array_role::host_weights) != nullptr;
    uploads_read_files_ = has_copy && owned.streams[step_array::host_copy].file != nullptr;
    for (std::size_t c = 0; c < chunks.size(); ++c) {
      for (piece_memory& piece : chunks[c]) {
        // Returns the piece's bytes of an array on the GPU, and those that take their place.
        const auto redirect = [&](std::size_t array, const direction& way, std::byte* elsewhere) {
          const array_width width = owned.streams[array].width;
          const std::size_t bytes = width.bytes_for(piece.position.size());
          const std::size_t place = piece.position.begin % (way.depth * table.update_chunk);
          std::byte* host =
              elsewhere != nullptr ? elsewhere : way.ring.data() + width.bytes_for(place);
          return copy{{std::exchange(piece.starts[array], host), bytes}, {host, bytes}};
        };
        if (downloads_.ring.size() > 0) {
          downloads_.copies[c].push_back(redirect(step_array::gradient, downloads_, nullptr));
        }
        if (has_copy || uploads_.ring.size() > 0) {
          const auto [gpu, host] =
              redirect(step_array::working, uploads_, piece.starts[step_array::host_copy]);
          uploads_.copies[c].push_back({host, gpu});
        }
      }
    }
    for (std::size_t bucket = 0; bucket < table.places.buckets(); ++bucket) {
      const index_range turns = order.turns_of({bucket, bucket + 1});
      for (std::size_t c = turns.begin; c < turns.end; ++c) {
        ++progress_[c].buckets;
      }
    }
  }

  /// Starts to download the chunks that lacked only this bucket. Its sums are final once the
  /// transfer stream of `gradients` has done its work so far.
  void download_early(std::size_t bucket, const transfer_queue& gradients) {
    const index_range turns =
        downloads_early_ ? order_.turns_of({bucket, bucket + 1}) : index_range{};
    if (!turns.empty()) {
      downloads_.queue->follow(gradients);
    }
    for (std::size_t c = turns.begin; c < turns.end; ++c) {
      if (++progress_[c].complete == progress_[c].buckets) {
        downloads_.start(c);
      }
    }
  }

  /// Drops the early downloads of gradients that no update is going to use. The next backward pass
  /// must not overwrite those while they are still being read.
  void cancel_downloads() {
    if (std::ranges::any_of(progress_, &chunk_progress::is_downloading)) {
      downloads_.queue->wait(stream::compute);
    }
    forget_progress();
  }

  /// Starts the other downloads that there is room for, after the host has seen the gradients'
  /// norm. Kernels and gathers may still be reading the old weights, so whatever overwrites those
  /// waits for the compute stream: the uploads, or the CPU itself if the weights are offloaded.
  void start() {
    start_downloads();
    forget_progress();
    uploads_.queue->wait(stream::transfer);
    if (are_weights_offloaded_) {
      uploads_.queue->synchronize();
    }
  }

  /// Runs `update` once a chunk has arrived and its place in the upload ring is free, and then
  /// starts the chunk's upload and the next download.
  void pass_through(std::size_t chunk, function_ref<void()> update) const {
    downloads_.await(chunk);
    uploads_.await(chunk);
    update();
    uploads_.start(chunk);
    download_after(chunk);
    if (uploads_read_files_ && chunk > 0) {
      uploads_.await(chunk - 1);  // It reads the place in the files' ring that is refilled next.
    }
  }

  /// These two are `start` and `pass_through` for a pass that only reads, before the update. Where
  /// the host has room for all gradients they stay there, and otherwise they come down twice.
  void start_downloads() {
    for (std::size_t c = 0; c < std::min(downloads_.depth, progress_.size()); ++c) {
      if (!progress_[c].is_downloading()) {
        downloads_.start(c);
      }
      progress_[c].complete = downloads_early_ ? progress_[c].buckets : 0;
    }
  }
  void look_at(std::size_t chunk, function_ref<void()> read) const {
    downloads_.await(chunk);
    read();
    download_after(chunk);
  }

  /// Makes the compute stream wait for the uploads so far.
  void await_uploads() const { uploads_.queue->wait(stream::compute); }

 private:
  struct copy {
    std::span<std::byte> from;
    std::span<std::byte> to;
  };

  /// A stream with an event for each place in its ring, and the copies of each chunk.
  struct direction {
    direction(const transfer_queue& beside, std::size_t ring_bytes, std::size_t chunks,
              std::size_t places)
        : depth(places),
          queue(beside.make_side_queue(depth)),
          ring(queue->allocate(tier::host, ring_bytes)),
          copies(chunks) {}

    void start(std::size_t chunk) const {
      for (const copy& one : copies[chunk]) {
        queue->copy(one.from, one.to);
      }
      queue->record(stream::transfer, chunk % depth);
    }
    void await(std::size_t chunk) const { queue->synchronize(chunk % depth); }

    std::size_t depth;
    std::unique_ptr<transfer_queue> queue;
    allocation<std::byte> ring;
    std::vector<std::vector<copy>> copies;
  };

  /// How many buckets a chunk has a part of, and how many of them this step has completed.
  struct chunk_progress {
    std::size_t buckets = 0;
    std::size_t complete = 0;

    [[nodiscard]] bool is_downloading() const { return complete == buckets; }
  };

  /// Starts the download that takes a chunk's place in the ring.
  void download_after(std::size_t chunk) const {
    if (chunk + downloads_.depth < progress_.size()) {
      downloads_.start(chunk + downloads_.depth);
    }
  }

  void forget_progress() {
    for (chunk_progress& chunk : progress_) {
      chunk.complete = 0;
    }
  }

  const update_order& order_;
  direction downloads_;
  direction uploads_;
  std::vector<chunk_progress> progress_;
  bool downloads_early_;
  bool are_weights_offloaded_;
  bool uploads_read_files_ = false;
};

}  // namespace shardstep::detail
