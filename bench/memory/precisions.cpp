// precision_benchmark FOLDER: a step through files, and a checkpoint, in each precision.

#include <algorithm>
#include <cstddef>
#include <exception>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <unistd.h>

#include <shardstep/io.hpp>
#include <shardstep/shardstep.hpp>

#include "../equal_units.hpp"
#include "../timing.hpp"

namespace {

namespace fs = std::filesystem;
namespace ss = shardstep;

constexpr std::size_t units = 32;
constexpr std::size_t unit_size = std::size_t{2} << 20U;
constexpr std::size_t parameters = units * unit_size;

void backward(ss::any_optimizer<>& model) {
  for (const ss::unit_id unit : model.layout().units()) {
    auto gradients = model.gradients(unit, ss::gradient_start::unset);
    std::ranges::fill(std::get<std::span<ss::bf16>>(gradients[0]), ss::bf16(1e-3F));
    model.reduce(std::move(gradients));
  }
}

double checkpoint_bytes(ss::any_optimizer<>& model, const fs::path& folder) {
  const fs::path scratch = folder / ("precision-benchmark-" + std::to_string(getpid()));
  std::size_t bytes = 0;
  for (const auto& file : fs::directory_iterator(ss::save_checkpoint(model, scratch))) {
    bytes += file.file_size();
  }
  fs::remove_all(scratch);
  return static_cast<double>(bytes);
}

void compare(const std::string& folder) {
  const std::vector precisions{ss::precision_id::mixed_bf16, ss::precision_id::split,
                               ss::precision_id::pure_bf16, ss::precision_id::compact};
  const ss::zero_options options{
      .max_grad_norm = 1.0,
      .offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder)};
  ss::single_rank alone;
  std::vector<ss::any_optimizer<>> models;
  std::vector<bench::contender> steps;
  for (const ss::precision_id precision : precisions) {
    models.emplace_back(bench::equal_units(units, unit_size), ss::adamw{}, precision, ss::zero<3>{},
                        alone, options);
    models.back().initialize([](ss::tensor_id /*tensor*/, std::size_t /*first*/,
                                std::span<float> values) { std::ranges::fill(values, 0.5F); });
    steps.push_back({.name = std::string{ss::name_of(precision)},
                     .parameters = parameters,
                     .run = [&models, k = steps.size()] { models[k].step(); },
                     .prepare = [&models, k = steps.size()] { backward(models[k]); }});
  }
  for (int round = 0; round < 11; ++round) {
    for (bench::contender& step : steps) {
      step.sample();
    }
  }

  std::cout
      << "| Precision | Bytes in files | Of bf16's | Step, ns | Of bf16's | Checkpoint bytes |\n";
  const auto in_files = [&](std::size_t k) {
    return static_cast<double>(models[k].memory().disk.total()) / parameters;
  };
  for (std::size_t k = 0; k < models.size(); ++k) {
    std::cout << "| " << steps[k].name << " | " << in_files(k) << " | " << in_files(k) / in_files(0)
              << " | " << steps[k].median() << " | " << steps[k].time_relative_to(steps[0]) << " | "
              << checkpoint_bytes(models[k], folder) / parameters << " |\n";
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: precision_benchmark FOLDER\n";
    return 2;
  }
  std::cout << std::fixed << std::setprecision(2);
  compare(argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
