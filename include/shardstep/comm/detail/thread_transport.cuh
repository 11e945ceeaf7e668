#pragma once

// The transport that optimizers on the `cuda` device use when their ranks are threads.

#include <chrono>
#include <cstddef>
#include <exception>
#include <span>
#include <string_view>

#include <shardstep/comm/detail/device_transport.hpp>
#include <shardstep/comm/detail/rendezvous.hpp>
#include <shardstep/cuda/memory.cuh>
#include <shardstep/cuda/stream.cuh>

namespace shardstep::detail {

/// Collectives on GPU memory between thread ranks, which may share one GPU. The threads meet only
/// to exchange addresses and events; each then queues its own copies. A stream only ever waits for
/// an event that is already recorded, so a rank that has left cannot block it.
class thread_transport final : public device_transport {
 public:
  thread_transport(rendezvous& place, int rank)
      : place_(&place), rank_(static_cast<std::size_t>(rank)) {}

  void queue_all_gather(std::span<const std::byte> mine, std::span<std::byte> all,
                        void* stream) override {
    collect("all_gather on the GPU", mine.data(), 0, all, static_cast<cudaStream_t>(stream));
  }

  void queue_all_to_all(std::span<const std::byte> from, std::size_t stride,
                        std::span<std::byte> to, void* stream) override {
    collect("all_to_all on the GPU", from.data(), stride, to, static_cast<cudaStream_t>(stream));
  }

  void check_progress(std::chrono::duration<double> /*waited*/) override {}

 private:
  /// Queues copies that fill slot r of `to` from `rank_ * stride` in what rank r offers.
  void collect(std::string_view call, const std::byte* offered, std::size_t stride,
               std::span<std::byte> to, cudaStream_t stream) {
    const std::size_t bytes = to.size() / place_->size();
    offered_ = offered;
    written_.record(stream);

    // A rank may not leave a meeting halfway, so a failure is kept until the end.
    std::exception_ptr failure;
    const auto guarded = [&](auto work) {
      return [&failure, work](std::span<const rendezvous::offer> all) {
        try {
          work(all);
        } catch (const error&) {
          failure = std::current_exception();
        }
      };
    };
    const auto copy_from_all = [&](std::span<const rendezvous::offer> all) {
      for (std::size_t r = 0; r < all.size(); ++r) {
        if (r != rank_) {
          peer(all[r]).written_.hold(stream);
        }
        copy_async(stream, peer(all[r]).offered_ + rank_ * stride, to.data() + r * bytes, bytes);
      }
      copied_.record(stream);
    };
    const auto await_readers = [&](std::span<const rendezvous::offer> all) {
      for (std::size_t r = 0; r < all.size(); ++r) {
        if (r != rank_) {
          peer(all[r]).copied_.hold(stream);
        }
      }
    };
    place_->meet(rank_, {{call, bytes, stride}, reinterpret_cast<const std::byte*>(this)},
                 guarded(copy_from_all), guarded(await_readers));
    if (failure) {
      // Other ranks' copies may still be reading this rank's buffer, and after a CUDA error the
      // events cannot be trusted to say when they end. So wait for the whole GPU.
      check_cuda_release(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
      place_->close(concat("rank ", rank_, " had a CUDA error in ", call));
      std::rethrow_exception(failure);
    }
  }

  static const thread_transport& peer(const rendezvous::offer& offer) {
    return *reinterpret_cast<const thread_transport*>(offer.data);
  }

  rendezvous* place_;
  std::size_t rank_;
  const std::byte* offered_ = nullptr;
  event written_;  ///< Passed when this rank's buffer is ready to be read.
  event copied_;   ///< Passed when this rank has read the others' buffers.
};

}  // namespace shardstep::detail
