#pragma once

// The bodies of read_config.hpp. A config is read in four stages:
//
//   text.hpp                decodes the file's bytes
//   hjson.hpp               parses the text into a tree of `node`s
//   *_keys.hpp              read the keys that we honour, through `entry`
//   unused_key_report.hpp   notes or refuses every key that is left

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include <shardstep/core/attributes.hpp>
#include <shardstep/deepspeed/detail/batch_keys.hpp>
#include <shardstep/deepspeed/detail/hjson.hpp>
#include <shardstep/deepspeed/detail/optimizer_keys.hpp>
#include <shardstep/deepspeed/detail/precision_keys.hpp>
#include <shardstep/deepspeed/detail/scheduler_keys.hpp>
#include <shardstep/deepspeed/detail/unused_key_report.hpp>
#include <shardstep/deepspeed/detail/zero_keys.hpp>
#include <shardstep/deepspeed/read_config.hpp>
#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/steps/state_arguments.hpp>

namespace shardstep {
namespace detail::configs {

/// DeepSpeed clips only if the value is above 0.
inline double read_clipping(const entry& given, double automatic) {
  if (!given.is_present()) {
    given.note(
        "left out, it is 1 as in DeepSpeed since 0.19.3; older ones did not clip, so write 0 for "
        "that");
  }
  return given.is("false") || given.is_negative() ? 0.0 : given.number(1.0, automatic);
}

/// Refuses any betas that a step would refuse. A schedule that cycles momentum might otherwise
/// reach them only after hours of training.
inline void check_betas(const entry& top, const deepspeed::grouped_config& out,
                        std::optional<std::int64_t> total_steps) {
  const auto check = [&](const auto& rule) {
    check_rule(rule);
    if (out.precision == precision_id::compact) {
      check_moment_blocks<precision::compact>(rule);
    }
  };
  if (momentum_cycle(out.schedule) == nullptr) {
    for (const builtin_rule& rule : out.rules) {
      top["optimizer"].with_key_context([&] { std::visit(check, rule); });
    }
    return;
  }
  // The cycle has its extreme momentum in the first two updates. After the cycle, decay raises the
  // momentum until the last update.
  for (const std::int64_t step : {std::int64_t{1}, std::int64_t{2}, total_steps.value_or(1)}) {
    top["scheduler"].with_key_context(
        [&] { std::visit(check, out.rules_at(std::max<std::int64_t>(step, 1)).front()); });
  }
}

inline void read_training_keys(const entry& top, purpose wanted,
                               const deepspeed::trainer_values& trainer,
                               deepspeed::grouped_config& out) {
  const std::span<const std::string_view> types{optimizer_types};
  read_rules(top["optimizer"], wanted == purpose::one_rule ? types.first(one_rule_types) : types,
             trainer, out);
  read_schedule(top, trainer, out);
  check_betas(top, out, trainer.total_steps);

  zero_options& options = out.options;
  options.max_grad_norm = read_clipping(top["gradient_clipping"], trainer.max_grad_norm);
  if (options.max_grad_norm > 0.0 && out.has_muon()) {
    top["gradient_clipping"].note(
        "the gradient is clipped before Muon orthogonalises it; DeepSpeed's ZeRO clips the result, "
        "which shortens its steps, so write 0 to compare the two");
  }
  if (const entry half = top["fp16"].members(); out.precision == precision_id::mixed_fp16) {
    options.loss_scale = read_loss_scaling(half, options.loss_scale.value_or(loss_scaling{}));
  } else {
    skip_loss_scaling(half, false);
  }
  if (const entry op = top["gradient_allreduce_op"]; op.is_set() && !op.is("mean")) {
    op.refuse("ranks are always averaged; remove this key, and pass step() a grad_scale");
  }

  const batch_sizes batch = batch_reader(top, trainer).read();
  out.micro_batch_size = static_cast<int>(batch.micro);
  out.accumulation_steps = static_cast<int>(batch.accumulation);
}

inline void read_memory_keys(const entry& top, const deepspeed::trainer_values& trainer,
                             deepspeed::grouped_config& out) {
  out.rules = read_rules_for_memory(top["optimizer"], trainer);
  for (const std::string_view key : {"scheduler", "gradient_clipping", "gradient_allreduce_op"}) {
    top[key].settle();
  }
  skip_loss_scaling(top["fp16"].members(), true);
  out.accumulation_steps = static_cast<int>(batch_reader(top, trainer).accumulation_for_memory());
}

SHARDSTEP_DETAIL_BODY deepspeed::grouped_config parse(purpose wanted, std::string_view bytes,
                                                      const std::string& file,
                                                      const deepspeed::trainer_values& trainer) {
  checked_count("trainer_values.ranks", trainer.ranks);
  checked_count("trainer_values.micro_batch_size", trainer.micro_batch_size);
  checked_count("trainer_values.accumulation_steps", trainer.accumulation_steps);
  if (wanted == purpose::one_rule && !trainer.rules.empty()) {
    fail("read_config cannot return trainer_values.rules; call read_grouped_config, or give .rule");
  }

  document whole{file, parse_hjson(bytes, file)};
  const entry top{whole};
  deepspeed::grouped_config out{.precision = read_precision(top, trainer),
                                .options = trainer.options,
                                .ranks = trainer.ranks};
  read_zero(top["zero_optimization"], trainer, out);
  if (wanted == purpose::memory) {
    read_memory_keys(top, trainer, out);
  } else {
    read_training_keys(top, wanted, trainer, out);
  }
  out.options.max_micro_batches = out.accumulation_steps;

  unused_key_report(whole, wanted == purpose::memory).report(top);
  for (auto& [line, note] : whole.notes) {
    out.notes.push_back(std::move(note));
  }
  return out;
}

SHARDSTEP_DETAIL_BODY deepspeed::config with_one_rule(deepspeed::grouped_config settings) {
  const auto narrow = []<class Rule>(const Rule& rule) -> any_rule {
    if constexpr (std::convertible_to<Rule, any_rule>) {
      return rule;
    } else {
      fail("a config cannot hold ", Rule::name, "; call read_grouped_config");
    }
  };
  return {.rule = std::visit(narrow, settings.rules.front()),
          .precision = settings.precision,
          .stage = settings.stage,
          .options = std::move(settings.options),
          .ranks = settings.ranks,
          .micro_batch_size = settings.micro_batch_size,
          .accumulation_steps = settings.accumulation_steps,
          .schedule = settings.schedule,
          .notes = std::move(settings.notes)};
}

// It reads one byte past the limit, so that `decode` notices a file that is too large. It does not
// ask for the size, because the file may be a pipe.
SHARDSTEP_DETAIL_BODY std::string read_bytes(const std::string& path) {
  const auto close = [](std::FILE* file) { static_cast<void>(std::fclose(file)); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  if (!file) {
    fail_on_file("read", path);
  }
  std::string bytes(largest_file + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (std::ferror(file.get()) != 0) {
    fail_on_file("read", path);
  }
  return bytes;
}

}  // namespace detail::configs

SHARDSTEP_DETAIL_BODY deepspeed::config deepspeed::read_config(const std::string& path,
                                                               const trainer_values& trainer) {
  using namespace detail::configs;
  return with_one_rule(parse(purpose::one_rule, read_bytes(path), path, trainer));
}

SHARDSTEP_DETAIL_BODY deepspeed::grouped_config deepspeed::read_grouped_config(
    const std::string& path, const trainer_values& trainer) {
  using namespace detail::configs;
  return parse(purpose::groups, read_bytes(path), path, trainer);
}

}  // namespace shardstep
