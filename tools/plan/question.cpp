#include "question.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include <shardstep/zero/detail/geometry/option_checks.hpp>

#include "flags.hpp"
#include "settings.hpp"

namespace plan {
namespace {

std::vector<cli::flag> flags_of(question& q) {
  return {
      {"--parameters", cli::count(q.parameters), "the model's size, such as 7B or 7.5e9"},
      {"--largest-unit", cli::count(q.largest_unit), "parameters in a block [a typical GPT's]"},
      {"--embeddings", cli::count(q.embeddings), "parameters that muon leaves to adamw [none]"},
      {"--config", cli::file_name(q.config),
       "a DeepSpeed config; flags that are given win over it"},
      {"--ranks", cli::whole_number(q.ranks, 1, 1 << 20), "ranks in the whole job"},
      {"--replicas", cli::whole_number(q.replicas, 1, 1 << 20),
       "copies of the model, each sharded over its own ranks"},
      {"--zero", cli::whole_number(q.zero, 0, 3), "ZeRO stage"},
      {"--accumulate", cli::whole_number(q.accumulate, 1, 65536), "micro-batches in a step"},
      {"--optimizer",
       cli::one_of(q.optimizer,
                   {"adamw", "adam", "lion", "adagrad", "sgd", "momentum_sgd", "lamb", "muon"}),
       "the rule"},
      {"--precision", cli::precision(q.precision), "storage of weights, gradients and states"},
      {"--offload", cli::one_of(q.offload, {"none", "cpu", "nvme"}),
       "where the states go, and at stage 3 the rest"},
      {"--states-only", cli::present(q.states_only), "offload only the states, even at stage 3"},
      {"--offload-dir", cli::folder_name(q.offload_dir), "the folder for nvme"},
      {"--no-overlap", cli::present(q.no_overlap), "leave out the buffers for overlap"},
      {"--no-shared-memory", cli::present(q.no_shared_memory),
       "plan for CPU ranks that copy, even on one host"},
      {"--device", cli::one_of(q.device, {"auto", "cpu", "cuda"}),
       "auto is cuda with --gpu-memory or --offload cpu"},
      {"--ranks-per-host", cli::whole_number(q.ranks_per_host, 1, 1 << 20),
       "0: all of up to 8 ranks, else 8 on GPUs and 1 on CPUs"},
      {"--host-memory", cli::size(q.host_memory), "another machine's free memory, such as 64GiB"},
      {"--gpu-memory", cli::size(q.gpu_memory), "free memory of each rank's GPU"},
      {"--disk", cli::size(q.disk), "free space in that machine's offload folder"},
      {"--memory-budget", cli::size(q.memory_budget), "the most for all ranks on a host"},
      {"--reserve", cli::size(q.reserve), "room for activations on each rank's device"},
      {"--json", cli::present(q.json), "print one JSON object"},
  };
}

/// A GPT of L layers is about 128 L wide, and so has 12 (128 L)^2 L parameters.
std::size_t typical_unit(std::size_t parameters) {
  const double layers = std::cbrt(static_cast<double>(parameters) / (12 * 128 * 128));
  return ss::detail::divide_up(parameters,
                               std::max<std::size_t>(1, static_cast<std::size_t>(layers)));
}

/// A unit as Muon sees it. Its group 0 has the matrices of the widest GPT block that fits in `room`
/// of the unit's `size` parameters, and group 1 has the rest.
std::vector<ss::tensor_spec> tensors_for_muon(const std::string& name, std::size_t size,
                                              std::size_t room) {
  auto width = static_cast<std::size_t>(std::sqrt(static_cast<double>(room) / 12));
  width -= 12 * width * width > room ? 1 : 0;
  std::vector<ss::tensor_spec> tensors;
  if (width > 0) {
    tensors = {{.name = name + ".qkv", .shape = {3 * width, width}},
               {.name = name + ".out", .shape = {width, width}},
               {.name = name + ".up", .shape = {4 * width, width}},
               {.name = name + ".down", .shape = {width, 4 * width}}};
  }
  if (const std::size_t rest = size - (12 * width * width); rest > 0) {
    tensors.push_back({.name = name, .shape = {rest}, .group = 1});
  }
  return tensors;
}

/// With Muon, the first `embeddings` parameters are in no matrix.
ss::layout equal_units(std::size_t parameters, std::size_t unit, bool with_muon,
                       std::size_t embeddings) {
  if (parameters / unit > 100'000) {
    throw cli::flag_error("--largest-unit " + std::to_string(unit) +
                          " makes more than 100000 units; give the size of a whole block");
  }
  ss::layout model;
  for (std::size_t first = 0; first < parameters; first += unit) {
    const std::string name = std::to_string(first);
    const std::size_t size = std::min(unit, parameters - first);
    const std::size_t end = first + size;
    if (with_muon) {
      model.add_unit(name, tensors_for_muon(name, size, end - std::clamp(embeddings, first, end)));
    } else {
      model.add_unit(name, {{.name = name, .shape = {size}}});
    }
  }
  return model;
}

ss::job_shape job_of(const question& asked, const ss::deepspeed::grouped_config& settings,
                     bool has_gpu) {
  // Configs nearly always offload to the CPU, so that alone does not ask for a GPU that is not
  // here.
  const bool offload_implies_gpu =
      settings.options.offload.states == ss::tier::host && has_gpu && asked.device == "auto";
  ss::job_shape job{.bytes = ss::parameter_bytes::of(settings.precision, settings.rules.front()),
                    .stage = settings.stage,
                    .ranks = asked.ranks,
                    .on_gpu = asked.device == "cuda" || asked.gpu_memory ||
                              asked.offload == "cpu" || offload_implies_gpu,
                    .options = settings.options};
  for (const ss::builtin_rule& rule : settings.rules) {
    job.groups.push_back(ss::parameter_bytes::of(settings.precision, rule));
  }
  if (asked.device == "cpu" && job.on_gpu) {
    throw cli::flag_error("--gpu-memory and --offload cpu are for a GPU; leave out --device cpu");
  }
  ss::memory_budget& budget = job.options.budget;
  (job.on_gpu ? budget.gpu_reserve : budget.host_reserve) = asked.reserve.value_or(0);
  return job;
}

ss::machine machine_of(const question& asked, const gpu_survey& here, const ss::job_shape& job,
                       std::size_t ranks) {
  ss::machine where;
  const auto add = [&](ss::resource kind, const char* source, std::optional<std::size_t> bytes) {
    if (bytes) {
      where.limits.push_back({kind, source, *bytes});
    }
  };
  if (!asked.host_memory) {
    where.limits = ss::current_memory_limits();
    const ss::folder_limits folder = ss::current_folder_limits(job.options.offload.folder);
    if (!asked.disk) {
      where.limits.insert(where.limits.end(), folder.limits.begin(), folder.limits.end());
    }
    where.folder_in_memory = folder.in_memory;
  }
  add(ss::resource::memory, "--host-memory", asked.host_memory);
  add(ss::resource::memory, "--memory-budget", asked.memory_budget);
  add(ss::resource::disk, "--disk", asked.disk);
  // Each rank is taken to be a process.
  for (ss::memory_limit& limit : where.limits) {
    limit.ranks = limit.kind == ss::resource::address_space ? 1 : ranks;
  }

  add(ss::resource::gpu_memory, "--gpu-memory", asked.gpu_memory);
  if (job.on_gpu && !asked.gpu_memory) {
    if (here.gpus.empty()) {
      throw cli::flag_error("the job needs a GPU, and this machine has none; give --gpu-memory");
    }
    for (std::size_t i = 0; i < std::min(ranks, here.gpus.size()); ++i) {
      where.limits.push_back(
          {ss::resource::gpu_memory, "the free memory of GPU " + std::to_string(i),
           here.gpus[i].free_bytes, ss::detail::divide_up(ranks - i, here.gpus.size())});
    }
  }
  return where;
}

}  // namespace

question parse_question(std::span<const std::string_view> arguments) {
  question asked;
  asked.ranks = 0;
  asked.given = parse_flags(flags_of(asked), arguments);
  asked.ranks = asked.ranks != 0 ? asked.ranks : std::max(1, asked.ranks_per_host);
  if (asked.ranks_per_host > asked.ranks) {
    throw cli::flag_error("--ranks-per-host " + std::to_string(asked.ranks_per_host) +
                          " is more than --ranks " + std::to_string(asked.ranks) +
                          "; --ranks counts the whole job");
  }
  if (asked.parameters > ss::detail::most_elements) {
    throw cli::flag_error("--parameters is more than 2^56; check its unit");
  }
  if (asked.embeddings > asked.parameters) {
    throw cli::flag_error("--embeddings is more than --parameters, which counts them too");
  }
  return asked;
}

std::string help_text() {
  question defaults;
  return describe_flags("shardstep-plan",
                        "Says what runs here, and whether a job fits. Exits with 1 if it does not.",
                        flags_of(defaults));
}

scenario scenario_of(const question& asked, const gpu_survey& here) {
  const ss::deepspeed::grouped_config settings = settings_of(asked);
  scenario made{.model = {},
                .job = job_of(asked, settings, !here.gpus.empty()),
                .where = {},
                .precision = settings.precision,
                .notes = settings.notes};
  if (settings.options.offload.states == ss::tier::host && !made.job.on_gpu) {
    made.notes.push_back(asked.config +
                         ": planning for CPU ranks, where offload to the CPU changes nothing; "
                         "give --gpu-memory to plan for GPUs");
  }
  if (settings.has_muon() && !asked.embeddings) {
    made.notes.emplace_back(
        "planning Muon for nearly all parameters; give --embeddings for those that AdamW takes");
  }
  const int usual = made.job.on_gpu ? 8 : 1;
  made.ranks_per_host = asked.ranks <= 8 ? asked.ranks : usual;
  made.ranks_per_host = asked.ranks_per_host != 0 ? asked.ranks_per_host : made.ranks_per_host;
  made.job.one_host = made.ranks_per_host == asked.ranks;
  made.where = machine_of(asked, here, made.job, static_cast<std::size_t>(made.ranks_per_host));
  if (const std::size_t parameters = asked.parameters.value_or(0); parameters > 0) {
    // Whole blocks for each rank, so that an estimate brings no padding with it.
    const std::size_t grain = ss::block_size * static_cast<std::size_t>(ss::detail::checked_shards(
                                                   made.job.options, asked.ranks));
    made.largest_unit = std::min(parameters, asked.largest_unit.value_or(ss::detail::round_up(
                                                 typical_unit(parameters), grain)));
    made.model = equal_units(parameters, made.largest_unit, settings.has_muon(),
                             asked.embeddings.value_or(0));
  }
  return made;
}

}  // namespace plan
