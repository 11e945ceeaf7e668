// libFuzzer's target for DeepSpeed configs. Each reading must either refuse the input with its
// place, or give settings that the library's own checks accept.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include <shardstep/deepspeed/read_config.hpp>

namespace {

namespace ss = shardstep;
namespace ds = shardstep::deepspeed;
using ss::detail::configs::purpose;

void require(bool holds) {
  if (!holds) {
    std::abort();
  }
}

void require_one_short_line(std::string_view message, std::string_view start) {
  require(message.starts_with(start) && message.size() < 1000 &&
          std::ranges::none_of(message, [](unsigned char letter) { return letter < ' '; }));
}

/// Returns nothing if `parse` refuses the text. An exception from the later checks is a finding.
std::optional<ds::grouped_config> checked(purpose wanted, std::string_view text) {
  ds::grouped_config config;
  try {
    config = parse(wanted, text, "f", ds::trainer_values{.ranks = 2, .total_steps = 100});
  } catch (const ss::usage_error& refusal) {
    require_one_short_line(refusal.what(), "shardstep: f:");
    return std::nullopt;
  }
  for (const std::string& note : config.notes) {
    require_one_short_line(note, "f:");
  }
  require(config.micro_batch_size >= 1 && config.options.max_micro_batches >= 1);
  ss::detail::check_offload_to_run(config.options.offload, config.stage);
  static_cast<void>(ss::loss_scaler{config.options.loss_scale.value_or(ss::loss_scaling{})});
  for (const ss::builtin_rule& rule : config.rules) {
    std::visit([](const auto& chosen) { ss::detail::check_rule(chosen); }, rule);
  }
  for (const std::int64_t step : {1L, 2L, 3L, 1000L, 5000L, ss::detail::most_schedule_steps}) {
    for (const ss::builtin_rule& rule : config.rules_at(step)) {
      std::visit([](const auto& chosen) { require(chosen.lr >= 0); }, rule);
    }
  }
  return config;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text{reinterpret_cast<const char*>(data), size};
  const auto planned = checked(purpose::memory, text);
  if (const auto trained = checked(purpose::groups, text)) {
    // What can be trained can be planned, and it is the same job.
    require(planned && planned->rules.size() == trained->rules.size() &&
            planned->precision == trained->precision &&
            planned->stage.number() == trained->stage.number() &&
            planned->accumulation_steps == trained->accumulation_steps);
  }
  return 0;
}
