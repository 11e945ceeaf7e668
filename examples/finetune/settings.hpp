// The command line, and how it combines with a DeepSpeed config.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/deepspeed/read_config.hpp>

#include "data.hpp"
#include "flags.hpp"
#include "lora.hpp"

namespace finetune {

struct settings {
  std::string model, data, output, adapter, config, offload_dir, logits;
  bool full = false;
  lora_config lora;
  double beta = 0.1;
  std::uint64_t seed = 1;
  std::int64_t epochs = 3;
  std::optional<std::size_t> steps;
  std::optional<double> lr;
  int batch = 4;
  int accumulate = 1;
  int zero = 3;
  std::string precision = "fp32";
  std::optional<std::size_t> memory_budget;
  int ranks = 1;
  bool mpi = false;
  std::int64_t save_every = 100;
  std::optional<std::size_t> max_file_size;
  cli::flag_names given;
};

inline cli::flag_value list_of_names(std::vector<std::string>& names) {
  return {"A,B", "", "names such as q_proj,v_proj", [&names](std::string_view text) {
            names.clear();
            std::istringstream list{std::string(text)};
            for (std::string name; std::getline(list, name, ',');) {
              names.push_back(name);
            }
            return !names.empty();
          }};
}

inline std::vector<cli::flag> flags_of(settings& run) {
  using namespace cli;
  constexpr int most = 1'000'000;
  return {
      {"--model", folder_name(run.model), "a Llama or Qwen3 in Hugging Face's format"},
      {"--data", file_name(run.data), "what prepare.py wrote; pairs are trained with DPO"},
      {"--output", folder_name(run.output), "for the result, and for checkpoints to resume from"},
      {"--full", present(run.full), "train all weights, and not a LoRA adapter"},
      {"--adapter", folder_name(run.adapter), "start from this peft adapter"},
      {"--lora-rank", whole_number(run.lora.rank, 1, 4096), "a new adapter's rank"},
      {"--lora-alpha", real_number(run.lora.alpha, "X", 1e-3, most), "its scale times its rank"},
      {"--lora-targets", list_of_names(run.lora.targets), "the projections that it adapts [all]"},
      {"--seed", whole_number(run.seed, 0, UINT64_MAX), "for its first values, and for rounding"},
      {"--beta", real_number(run.beta, "X", 1e-6, 100), "how closely DPO keeps to the reference"},
      {"--epochs", whole_number(run.epochs, 1, most), "passes over the data"},
      {"--steps", count(run.steps), "the run's length, in place of --epochs"},
      {"--config", file_name(run.config), "a DeepSpeed config; the next six flags win over it"},
      {"--lr", real_number(run.lr, "X", 0, 10), "the rate [2e-4; a tenth for --full, and for DPO]"},
      {"--batch", whole_number(run.batch, 1, 4096), "examples in each rank's micro-batch"},
      {"--accumulate", whole_number(run.accumulate, 1, 4096), "micro-batches in a step"},
      {"--zero", whole_number(run.zero, 0, 3), "the ZeRO stage"},
      {"--precision", precision(run.precision), "how weights and states are stored"},
      {"--offload-dir", folder_name(run.offload_dir), "keep weights and states in files there"},
      {"--memory-budget", size(run.memory_budget), "refuse a job that needs more on a host"},
      {"--ranks", whole_number(run.ranks, 1, 256), "ranks, as threads of this process"},
      {"--mpi", present(run.mpi), "each process of mpirun is a rank"},
      {"--save-every", whole_number(run.save_every, 1, most), "steps between checkpoints"},
      {"--max-file-size", size(run.max_file_size), "split --full's result into files [5GB]"},
      {"--logits", file_name(run.logits), "write the first example's final logits, as raw fp32"}};
}

inline settings parse_settings(std::span<const std::string_view> arguments) {
  settings run;
  run.given = cli::parse_flags(flags_of(run), arguments);
  for (const std::string flag : {"--model", "--data", "--output"}) {
    if (!run.given.contains(flag)) {
      throw cli::flag_error(flag + " is needed; --help lists the flags");
    }
  }
  const auto exclude = [&](const std::string& flag, const std::string& other) {
    if (run.given.contains(flag) && run.given.contains(other)) {
      throw cli::flag_error(other + " would have no effect with " + flag + "; leave one out");
    }
  };
  for (const char* new_adapter : {"--lora-rank", "--lora-alpha", "--lora-targets"}) {
    exclude("--full", new_adapter);
    exclude("--adapter", new_adapter);
  }
  exclude("--full", "--adapter");
  exclude("--steps", "--epochs");
  exclude("--mpi", "--ranks");
  return run;
}

/// The flags stand in for each "auto" of the config, and those that were given win over it.
inline ss::deepspeed::config config_for(const settings& run, int ranks, bool is_dpo,
                                        std::int64_t steps) {
  const double usual_lr = 2e-4 / (run.full ? 10 : 1) / (is_dpo ? 10 : 1);
  const ss::zero_stage stage{run.zero};
  const ss::tier tier = run.offload_dir.empty() ? ss::tier::device : ss::tier::disk;
  const ss::deepspeed::trainer_values flags{
      .ranks = ranks,
      .rule = ss::adamw{.lr = run.lr.value_or(usual_lr), .weight_decay = 0},
      .precision = ss::parse_precision(run.precision),
      .stage = stage,
      .micro_batch_size = run.batch,
      .accumulation_steps = run.accumulate,
      .warmup_steps = steps / 10,
      .total_steps = steps,
      .options = {.max_grad_norm = 1.0,
                  .max_micro_batches = run.accumulate,
                  .rounding_seed = run.seed,
                  .offload = ss::offload_options::to(tier, stage, run.offload_dir),
                  .budget = {.host = run.memory_budget}},
      .overrides = {.lr = run.given.contains("--lr"),
                    .precision = run.given.contains("--precision"),
                    .stage = run.given.contains("--zero"),
                    .micro_batch_size = run.given.contains("--batch"),
                    .accumulation_steps = run.given.contains("--accumulate"),
                    .offload = run.given.contains("--offload-dir")}};
  if (run.config.empty()) {
    return {flags.rule, flags.precision, stage, flags.options, ranks, run.batch, run.accumulate};
  }
  return ss::deepspeed::read_config(run.config, flags);
}

struct recipe {
  ss::deepspeed::config config;
  std::int64_t examples_per_step;
  std::int64_t steps;
};

/// The config is read twice: its batch decides the number of steps, which its schedule may need.
inline recipe recipe_for(const settings& run, int ranks, const dataset& data) {
  const ss::deepspeed::config first = config_for(run, ranks, data.has_pairs(), 1);
  const auto per_step = std::int64_t{first.micro_batch_size} * first.accumulation_steps * ranks;
  const std::int64_t steps = run.steps ? static_cast<std::int64_t>(*run.steps)
                                       : (run.epochs * data.size() + per_step - 1) / per_step;
  return {config_for(run, ranks, data.has_pairs(), steps), per_step, steps};
}

}  // namespace finetune
