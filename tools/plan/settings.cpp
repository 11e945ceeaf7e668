#include "settings.hpp"

#include <map>
#include <string>
#include <vector>

#include <shardstep/deepspeed/read_config.hpp>

namespace plan {
namespace {

std::vector<ss::builtin_rule> rules_named(const std::string& optimizer) {
  const std::map<std::string, std::vector<ss::builtin_rule>> rules{
      {"adamw", {ss::adamw{}}}, {"adam", {ss::adam{}}},
      {"lion", {ss::lion{}}},   {"adagrad", {ss::adagrad{}}},
      {"sgd", {ss::sgd{}}},     {"momentum_sgd", {ss::momentum_sgd{}}},
      {"lamb", {ss::lamb{}}},   {"muon", {ss::muon{}, ss::adamw{}}}};
  return rules.at(optimizer);
}

ss::tier tier_named(const std::string& offload) {
  if (offload == "none") {
    return ss::tier::device;
  }
  return offload == "cpu" ? ss::tier::host : ss::tier::disk;
}

ss::deepspeed::grouped_config settings_from_flags(const question& asked) {
  const ss::zero_stage stage{asked.zero};
  return {.rules = rules_named(asked.optimizer),
          .precision = ss::parse_precision(asked.precision),
          .stage = stage,
          .options = {.max_micro_batches = asked.accumulate,
                      .offload = ss::offload_options::to(tier_named(asked.offload), stage,
                                                         asked.offload_dir),
                      .replicas = asked.replicas}};
}

ss::deepspeed::grouped_config settings_from_file(const question& asked,
                                                 const ss::deepspeed::grouped_config& flags) {
  namespace configs = ss::detail::configs;
  const ss::deepspeed::trainer_values values{
      .ranks = asked.ranks,
      .precision = flags.precision,
      .stage = flags.stage,
      .accumulation_steps = asked.accumulate,
      .options = flags.options,
      .overrides = {.rule = asked.given.contains("--optimizer"),
                    .precision = asked.given.contains("--precision"),
                    .stage = asked.given.contains("--zero"),
                    .accumulation_steps = asked.given.contains("--accumulate"),
                    .offload = asked.given.contains("--offload"),
                    .replicas = asked.given.contains("--replicas")},
      .rules = flags.rules};
  return configs::parse(configs::purpose::memory, configs::read_bytes(asked.config), asked.config,
                        values);
}

}  // namespace

ss::deepspeed::grouped_config settings_of(const question& asked) {
  ss::deepspeed::grouped_config settings = settings_from_flags(asked);
  if (!asked.config.empty()) {
    settings = settings_from_file(asked, settings);
  }
  ss::zero_options& options = settings.options;
  options.overlap = options.overlap && !asked.no_overlap;
  options.share_memory = !asked.no_shared_memory;
  if (asked.states_only) {
    options.offload.weights = options.offload.gradients = ss::tier::device;
  }
  if (asked.given.contains("--offload-dir")) {
    options.offload.folder = asked.offload_dir;
  }
  return settings;
}

}  // namespace plan
