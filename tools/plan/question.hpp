// The flags, and the job and machine that they describe.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/zero/fit.hpp>

#include "flags.hpp"
#include "gpus.hpp"

namespace plan {

namespace ss = shardstep;

struct question {
  std::optional<std::size_t> parameters;
  std::optional<std::size_t> largest_unit;
  std::optional<std::size_t> embeddings;
  std::string config;  ///< Empty for none.
  int ranks = 1;
  int replicas = 1;
  int zero = 3;
  int accumulate = 1;
  std::string optimizer = "adamw";
  std::string precision = "bf16";
  std::string offload = "none";
  std::string offload_dir = ".";
  bool states_only = false;
  bool no_overlap = false;
  bool no_shared_memory = false;
  std::string device = "auto";
  int ranks_per_host = 0;  ///< 0 for the default.
  std::optional<std::size_t> host_memory;
  std::optional<std::size_t> gpu_memory;
  std::optional<std::size_t> disk;
  std::optional<std::size_t> memory_budget;
  std::optional<std::size_t> reserve;
  bool json = false;
  cli::flag_names given;
};

/// Throws cli::flag_error, naming the flag and the value, if `arguments` are not valid.
question parse_question(std::span<const std::string_view> arguments);
std::string help_text();

struct scenario {
  ss::layout model;
  std::size_t largest_unit = 0;
  ss::job_shape job;
  int ranks_per_host = 1;
  ss::machine where;
  ss::precision_id precision{};
  /// What was assumed, or passed over, in the config.
  std::vector<std::string> notes{};
};

/// Whatever the flags leave out is taken from this machine.
scenario scenario_of(const question& asked, const gpu_survey& here);

}  // namespace plan
