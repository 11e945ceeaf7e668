// AdamW on the GPU, against what the same GPU, bus and CPU can do in the same run.
//
//   cuda_benchmark [FILE]    FILE gets GPT-2's sizes and times as JSON, for compare_pytorch.py

#include <cstring>
#include <exception>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "gpt2.hpp"
#include "measure.cuh"

namespace bench {
namespace {

using ss::bf16;
constexpr ss::adamw rule{.lr = 1e-4, .weight_decay = 0.01};
constexpr int calls = 20;

/// One tensor, far larger than any cache. Traffic counts the bytes read and the bytes written.
void against_copy(const ss::cuda& gpu, std::size_t size) {
  auto w = filled<float>(gpu, size);
  auto g = filled<float>(gpu, size);
  auto m = filled<float>(gpu, size);
  auto v = filled<float>(gpu, size);
  auto w16 = filled<bf16>(gpu, size);
  auto g16 = filled<bf16>(gpu, size);
  const auto gigabytes_a_second = [&](double bytes_each, auto work) {
    return bytes_each * static_cast<double>(size) / seconds_for(calls, work) / 1e9;
  };
  const double copy = gigabytes_a_second(
      8, [&] { ss::detail::copy_async(gpu.stream, g.span().data(), w.span().data(), size); });
  const auto report = [&](const char* name, double step) {
    std::printf("%s step: %.0f GB/s, %.2f of a device copy's %.0f GB/s\n", name, step, step / copy,
                copy);
  };
  report("fp32", gigabytes_a_second(28, [&] {
           ss::step(gpu, rule, {.step = 100}, w.span(), g.span(), m.span(), v.span());
         }));
  report("bf16", gigabytes_a_second(28, [&] {
           ss::step(gpu, rule, {.step = 100}, ss::master_weights{w16.span(), w.span()}, g16.span(),
                    m.span(), v.span());
         }));
}

/// A list in fp32, with each buffer allocated on its own, as PyTorch's are.
void on_tensor_list(const ss::cuda& gpu, const ss::layout& model, const char* json_file) {
  std::vector<ss::buffer<float>> buffers;
  ss::tensor_list<ss::adamw> list;
  std::string sizes;
  for (const ss::tensor_id tensor : model.tensors()) {
    const std::size_t size = model.tensor(tensor).size();
    const auto next = [&] { return buffers.emplace_back(filled<float>(gpu, size)).span(); };
    list.add(next(), next(), next(), next());
    sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  }
  const ss::cuda_tensor_list tensors(gpu, list);
  ss::cuda_step_state state(gpu, {.max_grad_norm = 1.0, .steps_taken = 100});
  const double step = seconds_for(calls, [&] { ss::step(gpu, rule, {.step = 100}, tensors); });
  const double clipped = seconds_for(calls, [&] { ss::step(gpu, rule, state, tensors); });
  if (const ss::step_report last = state.report(gpu); last.skipped || last.clip_factor >= 1.0) {
    throw std::runtime_error("the clipped steps were skipped, or did not clip");
  }
  std::printf("%zu tensors, %zu parameters: step %.3f ms, clip and step %.3f ms\n", list.size(),
              model.parameters(), 1e3 * step, 1e3 * clipped);
  if (json_file != nullptr &&
      !(std::ofstream(json_file) << R"({"step": )" << step << R"(, "clip_and_step": )" << clipped
                                 << R"(, "sizes": [)" << sizes << "]}" << std::endl)) {
    throw std::runtime_error(std::string("cannot write ") + json_file);
  }
}

template <class T>
ss::buffer<T> filled_pinned(std::size_t size) {
  ss::buffer<T> values(ss::cpu<>{}, size, &ss::detail::pinned_memory);
  std::memset(static_cast<void*>(values.span().data()), typical_byte, values.bytes());
  return values;
}

/// Gradients down and weights up, both at once.
double bus_seconds(const ss::cuda& gpu, std::size_t size) {
  auto gradients = filled<bf16>(gpu, size);
  auto weights = filled<bf16>(gpu, size);
  auto arrived = filled_pinned<bf16>(size);
  auto leaving = filled_pinned<bf16>(size);
  const ss::detail::owned_stream up;
  return seconds_for(1, [&] {
    ss::detail::copy_async(gpu.stream, gradients.span().data(), arrived.span().data(), size);
    ss::detail::copy_async(up.get(), leaving.span().data(), weights.span().data(), size);
  });
}

double cpu_seconds(std::size_t size) {
  auto w16 = filled_pinned<bf16>(size);
  auto g16 = filled_pinned<bf16>(size);
  auto w = filled_pinned<float>(size);
  auto m = filled_pinned<float>(size);
  auto v = filled_pinned<float>(size);
  return seconds_for(1, [&] {
    ss::step(ss::cpu<>{}, rule, {.step = 100}, ss::master_weights{w16.span(), w.span()}, g16.span(),
             m.span(), v.span());
  });
}

/// The whole of `step()`: the norm, the transfers and the update.
double offloaded_seconds(const ss::cuda& gpu, const ss::layout& model) {
  ss::single_rank alone;
  ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<2>, ss::cuda> optimizer(
      model, rule, alone, {.max_grad_norm = 1.0, .offload = {.states = ss::tier::host}}, gpu);
  optimizer.initialize(
      [](ss::tensor_id /*tensor*/, std::size_t /*first*/, std::span<float> values) {
        std::fill(values.begin(), values.end(), 0.01F);
      });
  const auto backward = [&] {
    for (const ss::unit_id unit : model.units()) {
      auto gradients = optimizer.gradients(unit);
      for (std::size_t i = 0; i < gradients.size(); ++i) {
        fill(gpu, gradients[i]);
      }
      optimizer.reduce(std::move(gradients));
    }
  };
  return seconds_for(1, backward, [&] {
    if (optimizer.step().skipped) {
      throw std::runtime_error("an offloaded step was skipped");
    }
  });
}

void with_offload(const ss::cuda& gpu, const ss::layout& model) {
  const double bus = bus_seconds(gpu, model.parameters());
  const double cpu = cpu_seconds(model.parameters());
  const double step = offloaded_seconds(gpu, model);
  const double ratio = step / std::max(bus, cpu);
  std::printf(
      "offloaded step: %.1f ms, %.2f of the slower of the bus's %.1f ms and %d CPU threads' %.1f "
      "ms\n",
      1e3 * step, ratio, 1e3 * bus, ss::cpu<>{}.thread_count(), 1e3 * cpu);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  try {
    const shardstep::detail::owned_stream stream;
    const shardstep::cuda gpu{.stream = stream.get()};
    const shardstep::layout model = bench::gpt2_layout();
    bench::against_copy(gpu, model.parameters());
    bench::on_tensor_list(gpu, model, argc > 1 ? argv[1] : nullptr);
    bench::with_offload(gpu, model);
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "cuda_benchmark: %s\n", failure.what());
    return 1;
  }
}
