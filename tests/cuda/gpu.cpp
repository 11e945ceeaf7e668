#include "cuda/gpu.hpp"

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace test {
namespace {

constexpr std::size_t line = 64;

std::size_t misalignment(const buffer& host) {
  return reinterpret_cast<std::uintptr_t>(host.bytes().data()) % line;
}

}  // namespace

void require(cudaError_t result) {
  if (result != cudaSuccess) {
    throw std::runtime_error(std::string("the test's own call gave ") + cudaGetErrorName(result));
  }
}

stream::stream() { require(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking)); }

stream::~stream() {
  cudaStreamSynchronize(handle_);
  cudaStreamDestroy(handle_);
}

void stream::wait() const { require(cudaStreamSynchronize(handle_)); }

device_bytes allocate_on_device(std::size_t bytes) {
  void* memory = nullptr;
  require(cudaMalloc(&memory, bytes));
  return {static_cast<std::byte*>(memory), cudaFree};
}

void copy_now(cudaStream_t queue, void* to, const void* from, std::size_t bytes) {
  if (bytes > 0) {
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue));
    require(cudaStreamSynchronize(queue));
  }
}

mirror::mirror(cudaStream_t queue, buffer& host)
    : queue_(queue),
      host_(&host),
      before_(misalignment(host) == 0 ? 0 : line + misalignment(host)),
      bytes_(before_ + host.bytes().size() + (before_ == 0 ? 0 : line)),
      memory_(allocate_on_device(bytes_)) {
  upload();
}

std::byte* mirror::host_start() const {
  return reinterpret_cast<std::byte*>(host_->as<float>().data()) - before_;
}

void mirror::upload() const {
  if (bytes_ > 0) {
    require(cudaMemcpyAsync(memory_.get(), host_start(), bytes_, cudaMemcpyDefault, queue_));
  }
}

void mirror::download() const { copy_now(queue_, host_start(), memory_.get(), bytes_); }

gpu_tensor::gpu_tensor(cudaStream_t queue, tensor& host)
    : weights(queue, host.weights),
      working(queue, host.working),
      gradient(queue, host.gradient),
      m(queue, host.m),
      v(queue, host.v),
      factors(host.factors) {}

void gpu_tensor::download() const {
  for (const mirror* each : {&weights, &working, &gradient, &m, &v}) {
    each->download();
  }
}

std::vector<gpu_tensor> upload(cudaStream_t queue, std::span<tensor> tensors) {
  std::vector<gpu_tensor> copies;
  for (tensor& host : tensors) {
    copies.emplace_back(queue, host);
  }
  return copies;
}

std::function<void()> capture(cudaStream_t queue, const std::function<void()>& record) {
  require(cudaStreamBeginCapture(queue, cudaStreamCaptureModeGlobal));
  cudaGraph_t graph = nullptr;
  try {
    record();
  } catch (...) {
    if (cudaStreamEndCapture(queue, &graph) == cudaSuccess) {
      cudaGraphDestroy(graph);
    }
    throw;
  }
  require(cudaStreamEndCapture(queue, &graph));
  cudaGraphExec_t executable = nullptr;
  require(cudaGraphInstantiate(&executable, graph, 0));
  require(cudaGraphDestroy(graph));
  const std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>> owner(executable,
                                                                      cudaGraphExecDestroy);
  return [owner, queue] { require(cudaGraphLaunch(owner.get(), queue)); };
}

}  // namespace test
