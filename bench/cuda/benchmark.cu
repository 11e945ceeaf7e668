// AdamW on the GPU, against what the same GPU, bus and CPU can do in the same run.
//
//   cuda_benchmark [FILE [WIDTH]]
//
// FILE gets GPT-2's sizes and times as JSON, for compare_pytorch.py. WIDTH is the model's: 768,
// unless a rehearsal needs less.

#include <cstdint>
#include <cstring>
#include <exception>
#include <fstream>
#include <ranges>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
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
  auto m16 = filled<bf16>(gpu, size);
  auto v16 = filled<bf16>(gpu, size);
  ss::buffer<std::int16_t> rest16(gpu, size);
  ss::buffer<std::int8_t> rest8(gpu, size);
  ss::buffer<ss::moment_block> moments(gpu, ss::moment_block::count_for(size));

  const double elements = static_cast<double>(size);
  const double copy = 8 * elements / seconds_for(calls, [&] {
                        ss::detail::copy_async(gpu.stream, g.span().data(), w.span().data(), size);
                      });
  std::printf("| %zu elements | ms | GB/s | of a device copy's %.0f GB/s |\n", size, copy / 1e9);
  const auto report = [&](const char* name, double bytes_each, auto work) {
    const double seconds = seconds_for(calls, work);
    const double speed = bytes_each * elements / seconds;
    std::printf("| %s | %.3f | %.0f | %.2f |\n", name, 1e3 * seconds, speed / 1e9, speed / copy);
  };
  const auto report_update = [&](const char* name, double bytes_each, auto... arrays) {
    report(name, bytes_each, [&] { ss::step(gpu, rule, {.step = 100}, arrays...); });
  };
  report_update("fp32 update", 28, w.span(), g.span(), m.span(), v.span());
  report_update("mixed_bf16 update", 28, ss::master_weights{w16.span(), w.span()}, g16.span(),
                m.span(), v.span());
  report_update("split update", 26, ss::split_weights{w16.span(), rest16.span()}, g16.span(),
                m.span(), v.span());
  report_update("pure_bf16 update", 14, w16.span(), g16.span(), m16.span(), v16.span());
  report_update("compact update", 12.5, ss::split_weights{w16.span(), rest8.span()}, g16.span(),
                moments.span());

  // As a reduction on 8 ranks does it: an eighth of the elements from each, and one written.
  const std::size_t slice = size / 8 / ss::block_size * ss::block_size;
  report("average of 8 in bf16", 2.25, [&] {
    ss::detail::backend<ss::cuda>::average(
        gpu, ss::detail::stacked_arrays<bf16>{g16.span().data(), slice, 8}, m16.span().first(slice),
        false);
  });

  const ss::detail::allocation<ss::detail::exact_sum> total(1, &ss::detail::device_memory);
  const auto norm_kernel = [&] {
    ss::detail::launch_norm<bf16>(
        gpu.stream, ss::detail::one_tensor<const bf16*>::of(g16.span().data(), size), total.data());
  };
  report("bf16 norm", 2, norm_kernel);
  report("bf16 grad_norm, which waits", 2,
         [&] { static_cast<void>(ss::grad_norm(gpu, g16.span())); });
  ss::detail::backend<ss::cuda>::zero(gpu, g16.span());
  report("bf16 norm of zeros", 2, norm_kernel);
}

/// Seconds for an update and for a whole step, with each buffer allocated on its own, as PyTorch's
/// are.
template <class Precision>
std::pair<double, double> time_list(const ss::cuda& gpu, const ss::layout& model) {
  std::vector<ss::buffer<float>> floats;
  std::vector<ss::buffer<bf16>> halves;
  ss::tensor_list<ss::adamw, Precision> list;
  for (const ss::tensor_id tensor : model.tensors()) {
    const std::size_t size = model.tensor(tensor).size();
    const auto whole = [&] { return floats.emplace_back(filled<float>(gpu, size)).span(); };
    const auto half = [&] { return halves.emplace_back(filled<bf16>(gpu, size)).span(); };
    if constexpr (std::is_same_v<Precision, ss::precision::fp32>) {
      list.add(whole(), whole(), whole(), whole());
    } else {
      list.add(ss::master_weights{half(), whole()}, half(), whole(), whole());
    }
  }
  const ss::cuda_tensor_list tensors(gpu, list);
  ss::cuda_step_state state(gpu, {.max_grad_norm = 1.0, .steps_taken = 100});
  const double update = seconds_for(calls, [&] { ss::step(gpu, rule, {.step = 100}, tensors); });
  const double whole = seconds_for(calls, [&] { ss::step(gpu, rule, state, tensors); });
  if (const ss::step_report last = state.report(gpu); last.skipped || last.clip_factor >= 1.0) {
    throw std::runtime_error("the clipped steps were skipped, or did not clip");
  }
  return {update, whole};
}

void on_tensor_lists(const ss::cuda& gpu, const ss::layout& model, const char* json_file) {
  const auto [step, clipped] = time_list<ss::precision::fp32>(gpu, model);
  const double mixed = time_list<ss::precision::mixed_bf16>(gpu, model).second;
  std::printf(
      "%zu tensors: fp32 update %.3f ms, whole step %.3f ms, mixed_bf16 whole step %.3f ms\n",
      model.tensors().size(), 1e3 * step, 1e3 * clipped, 1e3 * mixed);
  std::string sizes;
  for (const ss::tensor_id tensor : model.tensors()) {
    sizes += (sizes.empty() ? "" : ", ") + std::to_string(model.tensor(tensor).size());
  }
  if (json_file != nullptr &&
      !(std::ofstream(json_file) << R"({"step": )" << step << R"(, "clip_and_step": )" << clipped
                                 << R"(, "mixed_step": )" << mixed << R"(, "sizes": [)" << sizes
                                 << "]}" << std::endl)) {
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

/// The norm, the transfers and the update. The backward pass only fills the gradients, and counts
/// too, since their download starts there.
double offloaded_seconds(const ss::cuda& gpu, const ss::layout& model) {
  ss::single_rank alone;
  ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<2>, ss::cuda> optimizer(
      model, rule, alone, {.max_grad_norm = 1.0, .offload = {.states = ss::tier::host}}, gpu);
  optimizer.initialize(
      [](ss::tensor_id /*tensor*/, std::size_t /*first*/, std::span<float> values) {
        std::fill(values.begin(), values.end(), 0.01F);
      });
  const auto backward = [&] {
    for (const ss::unit_id unit : model.units() | std::views::reverse) {
      auto gradients = optimizer.gradients(unit, ss::gradient_start::unset);
      for (std::size_t i = 0; i < gradients.size(); ++i) {
        fill(gpu, gradients[i]);
      }
      optimizer.reduce(std::move(gradients));
    }
  };
  return seconds_for(1, [&] {
    backward();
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
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A run that is cut short keeps its figures so far.
  try {
    const shardstep::detail::owned_stream stream;
    const shardstep::cuda gpu{.stream = stream.get()};
    const shardstep::layout model =
        argc > 2 ? bench::gpt2_layout(std::stoul(argv[2])) : bench::gpt2_layout();
    bench::against_copy(gpu, model.parameters());
    bench::on_tensor_lists(gpu, model, argc > 1 ? argv[1] : nullptr);
    bench::with_offload(gpu, model);
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "cuda_benchmark: %s\n", failure.what());
    return 1;
  }
}
