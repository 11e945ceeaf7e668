#pragma once

// The bodies of read_config.hpp. A config is read in four stages:
//
//   text.hpp                decodes the file's bytes
//   hjson.hpp               parses the text into a tree of `node`s
//   *_keys.hpp              read the keys that we honour, through `entry`
//   unused_key_report.hpp   notes or refuses every key that is left

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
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
inline void check_betas(const entry& top, const deepspeed::config& out,
                        std::optional<std::int64_t> total_steps) {
  const auto check = [&](const auto& rule) {
    check_rule(rule);
    if (out.precision == precision_id::compact) {
      check_moment_blocks<precision::compact>(rule);
    }
  };
  const auto* cycle = out.schedule ? std::get_if<deepspeed::one_cycle>(&*out.schedule) : nullptr;
  if (cycle == nullptr || !cycle->cycle_momentum) {
    top["optimizer"].with_key_context([&] { std::visit(check, out.rule); });
    return;
  }
  // The cycle has its extreme momentum in the first two updates. After the cycle, decay raises the
  // momentum until the last update.
  for (const std::int64_t step : {std::int64_t{1}, std::int64_t{2}, total_steps.value_or(1)}) {
    top["scheduler"].with_key_context(
        [&] { std::visit(check, out.rule_at(std::max<std::int64_t>(step, 1))); });
  }
}

inline void read_training_keys(const entry& top, const deepspeed::trainer_values& trainer,
                               deepspeed::config& out) {
  out.rule = read_rule(top["optimizer"], trainer);
  out.schedule = read_schedule(top, out.rule, trainer);
  check_betas(top, out, trainer.total_steps);

  zero_options& options = out.options;
  options.max_grad_norm = read_clipping(top["gradient_clipping"], trainer.max_grad_norm);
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
                             deepspeed::config& out) {
  out.rule = read_rule_for_memory(top["optimizer"], trainer);
  for (const std::string_view key : {"scheduler", "gradient_clipping", "gradient_allreduce_op"}) {
    top[key].settle();
  }
  skip_loss_scaling(top["fp16"].members(), true);
  out.accumulation_steps = static_cast<int>(batch_reader(top, trainer).accumulation_for_memory());
}

SHARDSTEP_DETAIL_BODY deepspeed::config parse(purpose wanted, std::string_view bytes,
                                              const std::string& file,
                                              const deepspeed::trainer_values& trainer) {
  checked_count("trainer_values.ranks", trainer.ranks);
  checked_count("trainer_values.micro_batch_size", trainer.micro_batch_size);
  checked_count("trainer_values.accumulation_steps", trainer.accumulation_steps);

  document whole{file, parse_hjson(bytes, file)};
  const entry top{whole};
  deepspeed::config out{.precision = read_precision(top, trainer),
                        .options = trainer.options,
                        .ranks = trainer.ranks};
  read_zero(top["zero_optimization"], trainer, out);
  (wanted == purpose::memory ? read_memory_keys : read_training_keys)(top, trainer, out);
  out.options.max_micro_batches = out.accumulation_steps;

  unused_key_report(whole, wanted == purpose::memory).report(top);
  for (auto& [line, note] : whole.notes) {
    out.notes.push_back(std::move(note));
  }
  return out;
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
  return parse(purpose::training, read_bytes(path), path, trainer);
}

}  // namespace shardstep
