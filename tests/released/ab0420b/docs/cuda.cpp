// The snippets of docs/cuda.md, compiled against the stand-in.

#include <cstdint>
#include <span>

#include <shardstep/cuda.cuh>
#include <shardstep/nccl.cuh>

namespace ss = shardstep;

namespace docs {

void launch_backward(cudaStream_t stream, const float* loss_scale);

bool on_device(cudaStream_t stream, const ss::adamw& rule, std::int64_t t, std::span<float> w,
               std::span<float> g, std::span<float> m, std::span<float> v,
               const ss::tensor_list<ss::adamw>& tensors) {
  const ss::cuda device{.stream = stream};  // on the calling thread's current GPU
  ss::step(device, rule, {.step = t}, w, g, m, v);

  const ss::cuda_tensor_list resident(device, tensors);  // copies a tensor_list's table, once
  ss::step(device, rule, {.step = t}, resident);         // one launch, however long the list

  ss::cuda_step_state state(device, {.max_grad_norm = 1.0, .loss_scale = ss::loss_scaling{}});

  launch_backward(stream, state.loss_scale());  // a const float* in device memory
  ss::step(device, rule, state, resident);      // three launches; fit for a CUDA graph

  const ss::step_report report = state.report(device);  // waits; call it when you want to know
  return report.skipped;
}

void sharded(ncclComm_t nccl_comm, cudaStream_t stream, const ss::layout& layout,
             const ss::adamw& rule) {
  const ss::zero_options options{.offload = {.states = ss::tier::host}};

  ss::nccl_communicator ranks(nccl_comm);  // <shardstep/nccl.cuh>
  ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>, ss::cuda> optimizer(
      layout, rule, ranks, options, ss::cuda{.stream = stream});
  optimizer.step();
}

}  // namespace docs
