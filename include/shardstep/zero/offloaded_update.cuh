#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/cpu/backend.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/zero/cuda_queue.cuh>
#include <shardstep/zero/shard_updater.hpp>

namespace shardstep::detail {

/// ZeRO-Offload. States and masters or remainders stay in host memory or files, and the CPU kernels
/// update them, a chunk at a time, through a ring of staging buffers:
///
///   download stream   gradients of chunk c + 1, in their stored type
///   CPU               update of chunk c
///   upload stream     working weights of chunk c - 1
///
/// Weights with a master are written to a staging buffer. Others are updated in the host's own
/// copy, and uploaded from there.
template <class Rule>
class offloaded_update {
 public:
  offloaded_update(const cuda& device, communicator_ref ranks, const zero_options& options,
                   const owned_memory& owned, step_maker<Rule, cpu<>> make)
      : host_(cpu<>{options.offload.threads}.shared_by(ranks.ranks_in_process())),
        has_copy_(owned.arrays[step_array::host_copy].width.bytes > 0),
        downloads_(device, ranks, options, depth),
        uploads_(device, ranks, options, depth),
        gradients_(options.offload.gradients == tier::device, step_array::gradient, owned,
                   downloads_),
        weights_(options.offload.weights == tier::device && !has_copy_, step_array::working, owned,
                 uploads_),
        files_(owned.make_ring(options.offload.io_uring, uploads_.memory(tier::host))) {
    static_cast<void>(host_.active_isa());
    for (piece_list& pieces : owned.chunks(files_)) {
      chunk next;
      for (piece_memory& piece : pieces) {
        move_to_host(piece, next);
      }
      next.step = make(host_, pieces, nullptr);
      chunks_.push_back(std::move(next));
    }
  }

  /// Returns when the CPU has finished. The main stream waits for the last uploads.
  void apply(const Rule& rule, const step_context& context) const {
    // Uploads need no such wait: each starts after the host has seen a download finish.
    downloads_.follow_main();
    for (std::size_t c = 0; c < std::min(depth, chunks_.size()); ++c) {
      download(c);
    }
    const auto update = [&](std::size_t c) {
      downloads_.wait_for_mark(c % depth);
      uploads_.wait_for_mark(c % depth);
      chunks_[c].step->run(host_, rule, context);
      run(uploads_, chunks_[c].uploads, c);
      if (c + depth < chunks_.size()) {
        download(c + depth);
      }
      if (has_copy_ && files_) {
        uploads_.wait_for_mark(c % depth);  // They read the files' ring, which is about to move on.
      }
    };
    if (files_) {
      files_->pass(update);
    }
    for (std::size_t c = 0; !files_ && c < chunks_.size(); ++c) {
      update(c);
    }
    uploads_.join_main();
  }

  [[nodiscard]] memory_plan memory() const {
    return {.pinned = {.buffers = gradients_.memory.bytes() + weights_.memory.bytes() +
                                  (files_ ? files_->bytes() : 0)}};
  }
  [[nodiscard]] std::string file_io() const { return files_ ? files_->method() : ""; }

 private:
  static constexpr std::size_t depth = bus_ring_depth;

  struct transfer {
    std::span<const std::byte> from;
    std::span<std::byte> to;
  };

  struct chunk {
    std::vector<transfer> downloads;
    step_pointer<Rule, cpu<>> step;
    std::vector<transfer> uploads;
  };

  /// The staging buffers of one array; empty if it does not need them.
  struct bus_ring {
    bus_ring(bool needed, std::size_t array, const owned_memory& owned,
             const side_queue<cuda>& queue)
        : width(owned.arrays[array].width),
          period(depth * owned.chunk_size),
          memory(needed ? width.bytes_for(bus_ring_size(owned.elements, owned.chunk_size)) : 0,
                 queue.memory(tier::host)) {
      backend<cpu<isa::scalar>>::zero({}, memory.span());  // It may be pageable, and not committed.
    }

    [[nodiscard]] bool used() const { return memory.size() > 0; }
    [[nodiscard]] std::byte* at(index_range position) const {
      return memory.data() + width.bytes_for(position.begin % period);
    }

    array_width width;
    std::size_t period;
    allocation<std::byte> memory;
  };

  /// Points a piece's arrays on the GPU at host memory, and notes the copies that that takes.
  void move_to_host(piece_memory& piece, chunk& owner) const {
    if (gradients_.used()) {
      std::byte*& start = piece.starts[step_array::gradient];
      const std::size_t bytes = gradients_.width.bytes_for(piece.position.size());
      const std::byte* on_gpu = std::exchange(start, gradients_.at(piece.position));
      owner.downloads.push_back({{on_gpu, bytes}, {start, bytes}});
    }
    if (has_copy_ || weights_.used()) {
      std::byte*& start = piece.starts[step_array::working];
      const std::size_t bytes = weights_.width.bytes_for(piece.position.size());
      std::byte* on_gpu = std::exchange(
          start, has_copy_ ? piece.starts[step_array::host_copy] : weights_.at(piece.position));
      owner.uploads.push_back({{start, bytes}, {on_gpu, bytes}});
    }
  }

  void download(std::size_t c) const { run(downloads_, chunks_[c].downloads, c); }

  static void run(const side_queue<cuda>& queue, const std::vector<transfer>& transfers,
                  std::size_t c) {
    for (const transfer& one : transfers) {
      queue.copy(one.from, one.to);
    }
    queue.mark_side(c % depth);
  }

  cpu<> host_;
  bool has_copy_;
  side_queue<cuda> downloads_;
  side_queue<cuda> uploads_;
  bus_ring gradients_;
  bus_ring weights_;
  std::optional<file_ring> files_;
  std::vector<chunk> chunks_;
};

}  // namespace shardstep::detail
