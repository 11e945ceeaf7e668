#pragma once

// The transport that optimizers on the `cuda` device use when their ranks are threads.

#include <cstddef>
#include <exception>
#include <span>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/thread_transport.hpp>
#include <shardstep/cuda/memory.cuh>
#include <shardstep/cuda/stream.cuh>

namespace shardstep::detail {

/// Collectives on GPU memory between thread ranks, which may share one GPU. The threads meet only
/// to exchange addresses and events; each then queues its own copies. A stream only ever waits for
/// an event that is already recorded, so a rank that has left cannot block it.
class thread_gpu_transport final : public transport {
 public:
  explicit thread_gpu_transport(communicator_ref threads)
      : place_(threads_of(threads)), order_(host_transport_of(threads)->order()) {}

  [[nodiscard]] agreed_order* order() override { return order_; }

  void run(const transfer& what, void* on_stream) override {
    auto* const stream = static_cast<cudaStream_t>(on_stream);
    const team among = what.among;
    offered_ = what.from;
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
      gpus_.resize(among.size);
      for (std::size_t place = 0; place < among.size; ++place) {
        gpus_[place] = peer(all[among.member(place)]).gpu_;
      }
      for (std::size_t place = 0; place < among.size; ++place) {
        const thread_gpu_transport& sender = peer(all[among.member(place)]);
        if (&sender != this) {
          sender.written_.hold(stream);
        }
        what.for_each_run(place, [&](std::size_t offset, std::byte* to) {
          copy_async(stream, sender.offered_ + offset, to, what.bytes);
        });
      }
      copied_.record(stream);
    };
    const auto await_readers = [&](std::span<const rendezvous::offer> all) {
      for (std::size_t place = 0; place < among.size; ++place) {
        if (place != among.index()) {
          peer(all[among.member(place)]).copied_.hold(stream);
        }
      }
    };
    place_->meet(among.rank, offer_for(what, this), guarded(copy_from_all), guarded(await_readers));
    if (failure) {
      // Other ranks' copies may still be reading this rank's buffer, and after a CUDA error the
      // events cannot be trusted to say when they end. So wait for all of their GPUs.
      for (const int gpu : gpus_) {
        check_cuda_release(cudaSetDevice(gpu), "cudaSetDevice");
        check_cuda_release(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
      }
      check_cuda_release(cudaSetDevice(gpu_), "cudaSetDevice");
      place_->close(concat("rank ", among.rank, " had a CUDA error in ", what.name()));
      std::rethrow_exception(failure);
    }
  }

 private:
  static const thread_gpu_transport& peer(const rendezvous::offer& offer) {
    return *reinterpret_cast<const thread_gpu_transport*>(offer.data);
  }

  rendezvous* place_;
  agreed_order* order_;
  int gpu_ = current_gpu();
  /// Those of the latest team.
  std::vector<int> gpus_;
  const std::byte* offered_ = nullptr;
  event written_;  ///< Passed when this rank's buffer is ready to be read.
  event copied_;   ///< Passed when this rank has read the others' buffers.
};

}  // namespace shardstep::detail
