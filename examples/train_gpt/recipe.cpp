#include "recipe.hpp"

#include <cstddef>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include <shardstep/deepspeed/read_config.hpp>

#include "schedule.hpp"

namespace train_gpt {
namespace {

namespace ss = shardstep;

/// The rule of each group, at a peak rate that trains the default model well.
std::vector<ss::builtin_rule> rules_named(const std::string& name) {
  constexpr ss::adamw adamw{.lr = 3e-3, .beta2 = 0.99, .weight_decay = 0.1};
  const std::map<std::string, std::vector<ss::builtin_rule>> rules{
      {"adamw", {adamw}},
      {"adam", {ss::adam{.lr = 3e-3, .beta2 = 0.99}}},
      {"lion", {ss::lion{.lr = 6e-4, .weight_decay = 0.5}}},
      {"adagrad", {ss::adagrad{.lr = 1e-2}}},
      {"sgd", {ss::sgd{.lr = 0.2}}},
      {"momentum_sgd", {ss::momentum_sgd{.lr = 0.07}}},
      {"lamb", {ss::lamb{.lr = 5e-3, .beta2 = 0.99, .weight_decay = 0.1}}},
      {"muon", {ss::muon{.lr = 1e-2}, adamw}}};
  return rules.at(name);
}

double rate_of(const ss::builtin_rule& rule) {
  return std::visit([](const auto& chosen) { return chosen.lr; }, rule);
}

/// --lr is the first group's rate, and the others keep their ratio to it.
std::vector<ss::builtin_rule> rules_of(const settings& run) {
  const double divisor = run.model_dir.empty() ? 1 : 30;  // Or a model would lose what it knows.
  std::vector<ss::builtin_rule> rules = rules_named(run.optimizer);
  const double usual = rate_of(rules.front());
  const double lr = run.lr.value_or(usual / divisor);
  for (ss::builtin_rule& rule : rules) {
    std::visit([&](auto& chosen) { chosen.lr = lr * (chosen.lr / usual); }, rule);
  }
  return rules;
}

recipe recipe_of_flags(const settings& run) {
  const ss::tier where = run.offload == "nvme" ? ss::tier::disk : ss::tier::device;
  const ss::zero_stage stage{run.zero};
  return {.rules = rules_of(run),
          .precision = ss::parse_precision(run.precision),
          .stage = stage,
          .options = {.max_grad_norm = 1.0,
                      .max_micro_batches = static_cast<int>(run.accumulate),
                      .rounding_seed = run.seed,
                      .max_gathered_units = 1,
                      .max_open_gradients = 1,
                      .buckets = {.largest_resident_unit = 0},  // Even a toy is really sharded.
                      .offload = ss::offload_options::to(where, stage, run.offload_dir),
                      .budget = {.host = run.memory_budget},
                      .replicas = run.replicas,
                      .reduction = run.reduction == "native" ? ss::reduction_method::native
                                                             : ss::reduction_method::ordered},
          .ranks = run.ranks,
          .micro_batch_size = static_cast<int>(run.batch),
          .accumulation_steps = static_cast<int>(run.accumulate)};
}

/// The flags stand in for each "auto", and those that were given win over the file.
recipe recipe_of_file(const settings& run, const recipe& flags) {
  const auto given = [&](const char* flag) { return run.given.contains(flag); };
  const ss::deepspeed::trainer_values trainer{
      .ranks = flags.ranks,
      .precision = flags.precision,
      .stage = flags.stage,
      .micro_batch_size = flags.micro_batch_size,
      .accumulation_steps = flags.accumulation_steps,
      .warmup_steps = rate_factor.warmup_steps,
      .total_steps = static_cast<std::int64_t>(run.steps),
      .options = flags.options,
      .overrides = {.rule = given("--optimizer"),
                    .lr = given("--lr"),
                    .precision = given("--precision"),
                    .stage = given("--zero"),
                    .micro_batch_size = given("--batch"),
                    .accumulation_steps = given("--accumulate"),
                    .offload = given("--offload"),
                    .replicas = given("--replicas")},
      .rules = flags.rules};
  recipe chosen = ss::deepspeed::read_grouped_config(run.config, trainer);
  if (chosen.has_muon() && !given("--optimizer")) {
    chosen.notes.push_back(run.config + ": Muon leaves wte and wpe to Adam, unlike DeepSpeed's");
  }
  ss::offload_options& offload = chosen.options.offload;
  if (given("--offload-dir") && offload.folder != run.offload_dir) {
    chosen.notes.push_back(run.config + ": nvme_path: no effect: --offload-dir overrides it");
    offload.folder = run.offload_dir;
  }
  if (offload.states == ss::tier::host || offload.weights == ss::tier::host) {
    chosen.notes.push_back(run.config + ": offload to cpu: no effect: the model is there already");
  }
  if (chosen.micro_batch_size > largest_batch || chosen.accumulation_steps > largest_batch) {
    throw std::runtime_error("'" + run.config + "' asks for " +
                             std::to_string(chosen.accumulation_steps) + " micro-batches of " +
                             std::to_string(chosen.micro_batch_size) +
                             " sequences; keep both to at most " + std::to_string(largest_batch));
  }
  return chosen;
}

}  // namespace

recipe choose_recipe(const settings& run) {
  const recipe flags = recipe_of_flags(run);
  recipe chosen = run.config.empty() ? flags : recipe_of_file(run, flags);
  ss::zero_options& options = chosen.options;
  options.overlap = options.overlap && !run.no_overlap;
  options.share_memory = !run.no_shared_memory;
  options.group_size = run.group_size;
  return chosen;
}

settings with_recipe(settings run, const recipe& chosen) {
  const auto take = [&](const auto& rule) {
    run.optimizer = rule.name;
    run.lr = rule.lr;
  };
  std::visit(take, chosen.rules.front());
  run.precision = ss::name_of(chosen.precision);
  run.zero = chosen.stage.number();
  run.replicas = chosen.options.replicas;
  run.offload_dir = chosen.options.offload.folder;
  run.batch = static_cast<std::size_t>(chosen.micro_batch_size);
  run.accumulate = static_cast<std::size_t>(chosen.accumulation_steps);
  return run;
}

double next_rate(const settings& run, const recipe& chosen, std::uint64_t done,
                 std::int64_t updates, std::size_t group) {
  if (run.config.empty()) {
    return rate_of(chosen.rules[group]) * rate_factor(static_cast<std::int64_t>(done) + 1);
  }
  return rate_of(chosen.rules_at(updates + 1)[group]);
}

}  // namespace train_gpt
