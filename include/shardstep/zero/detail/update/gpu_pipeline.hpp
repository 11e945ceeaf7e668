#pragma once

// ZeRO-Offload. States and master weights stay in host memory or files, and the CPU updates them a
// chunk at a time, while two streams keep it fed:
//
//   download stream   gradients of chunk c + 1, in their stored type
//   CPU               update of chunk c
//   upload stream     working weights of chunk c - 1
//
// Weights that have a master are written to a staging ring. Others are updated in the host's own
// copy, and uploaded from there.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/update/owned_pieces.hpp>

namespace shardstep::detail {

class gpu_pipeline {
 public:
  /// Points the GPU's arrays in `chunks` at host memory, and notes the copies that this takes.
  gpu_pipeline(const owned_pieces& owned, const array_table& table, const engine_setup& setup,
               std::vector<piece_list>& chunks)
      : downloads_(table.bytes(array_role::download_ring), setup, chunks.size()),
        uploads_(table.bytes(array_role::upload_ring), setup, chunks.size()) {
    const bool has_copy = table.find(array_role::host_weights) != nullptr;
    uploads_read_files_ = has_copy && owned.streams[step_array::host_copy].file != nullptr;
    for (std::size_t c = 0; c < chunks.size(); ++c) {
      for (piece_memory& piece : chunks[c]) {
        const std::size_t place = piece.position.begin % (bus_ring_depth * table.update_chunk);
        // Returns the piece's bytes of an array on the GPU, and those that take their place.
        const auto redirect = [&](std::size_t array, const direction& way, std::byte* elsewhere) {
          const array_width width = owned.streams[array].width;
          const std::size_t bytes = width.bytes_for(piece.position.size());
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
  }

  /// Starts the first downloads, once the compute stream has made the gradients. Uploads need no
  /// such wait, since each starts after the host has seen a download finish.
  void start() const {
    downloads_.queue->wait(stream::transfer);
    for (std::size_t c = 0; c < std::min(bus_ring_depth, downloads_.copies.size()); ++c) {
      downloads_.start(c);
    }
  }

  /// Runs `update` once a chunk has arrived and its place in the upload ring is free, and then
  /// starts the chunk's upload and the next download.
  void pass_through(std::size_t chunk, function_ref<void()> update) const {
    downloads_.await(chunk);
    uploads_.await(chunk);
    update();
    uploads_.start(chunk);
    if (chunk + bus_ring_depth < downloads_.copies.size()) {
      downloads_.start(chunk + bus_ring_depth);
    }
    if (uploads_read_files_) {
      uploads_.await(chunk);  // It reads the files' ring, which is about to move on.
    }
  }

  /// Makes the compute stream wait for the last uploads.
  void finish() const { uploads_.queue->wait(stream::compute); }

 private:
  struct copy {
    std::span<std::byte> from;
    std::span<std::byte> to;
  };

  /// A stream with an event for each place in its ring, and the copies of each chunk.
  struct direction {
    direction(std::size_t ring_bytes, const engine_setup& setup, std::size_t chunks)
        : queue(setup.device.make_queue(setup, bus_ring_depth)),
          ring(queue->allocate(tier::host, ring_bytes)),
          copies(chunks) {}

    void start(std::size_t chunk) const {
      for (const copy& one : copies[chunk]) {
        queue->copy(one.from, one.to);
      }
      queue->record(stream::transfer, chunk % bus_ring_depth);
    }
    void await(std::size_t chunk) const { queue->synchronize(chunk % bus_ring_depth); }

    std::unique_ptr<transfer_queue> queue;
    allocation<std::byte> ring;
    std::vector<std::vector<copy>> copies;
  };

  direction downloads_;
  direction uploads_;
  bool uploads_read_files_ = false;
};

}  // namespace shardstep::detail
