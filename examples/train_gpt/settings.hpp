// What a run is asked to do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "flags.hpp"
#include "model/architecture.hpp"

namespace train_gpt {

/// The most sequences in a micro-batch, and the most micro-batches in a step.
inline constexpr int largest_batch = 65536;

struct settings {
  std::string data;    ///< Empty for the library's headers.
  std::string log;     ///< Empty for none.
  std::string config;  ///< Empty for none.
  std::uint64_t steps = 1000;
  std::uint64_t seed = 1;
  std::string comm = "threads";
  int ranks = 0;  ///< 0 until `with_ranks`, unless --ranks is given.
  int threads = 0;
  int zero = 3;
  int replicas = 1;
  int group_size = 0;
  std::string reduction = "ordered";
  std::size_t batch = 8;
  std::size_t accumulate = 1;
  std::string optimizer = "adamw";
  std::string precision = "bf16";
  std::string isa = "auto";
  std::optional<double> lr;  ///< Empty for the usual rate, until `with_recipe`.
  double timeout = 600;      ///< In seconds.
  bool no_overlap = false;
  bool no_shared_memory = false;
  std::string offload = "none";
  std::string offload_dir = ".";
  std::optional<std::size_t> memory_budget;
  std::string save;              ///< Empty for no checkpoints.
  std::uint64_t save_every = 0;  ///< 0 for only the last.
  bool save_in_background = false;
  std::size_t keep = 3;
  std::string resume;       ///< Empty to start afresh.
  std::string export_file;  ///< Empty for none.
  std::string export_type = "fp32";
  std::size_t sample = 400;
  std::size_t context = 64;  ///< Tokens in a sequence; a loaded model may have room for more.
  gpt_config model;
  std::string model_dir;    ///< Empty to start from random weights.
  std::string name_prefix;  ///< What its files put before each tensor's name.
  cli::flag_names given;    ///< The flags on the command line.

  [[nodiscard]] std::size_t sequences_per_step() const {
    return static_cast<std::size_t>(ranks) * accumulate * batch;
  }
};

/// Throws cli::flag_error, naming the flag and the value, if `arguments` are not valid.
settings parse_settings(std::span<const std::string_view> arguments);

/// `run` with its number of ranks: under MPI that of the `processes`, which --ranks must not
/// contradict; otherwise --ranks, or 2.
settings with_ranks(settings run, std::optional<int> processes);

std::string help_text();

}  // namespace train_gpt
