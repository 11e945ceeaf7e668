#pragma once

// Reads the sections "fp16" and "bf16": the precision and the loss scaling.

#include <algorithm>
#include <cmath>
#include <string_view>

#include <shardstep/deepspeed/config.hpp>
#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/deepspeed/detail/optimizer_keys.hpp>

namespace shardstep::detail::configs {

/// People write `"bf16": true` for `"bf16": {"enabled": true}`.
inline entry switch_of(const entry& section) {
  return section.is_object() ? section["enabled"] : section;
}

inline precision_id read_precision(const entry& top, const deepspeed::trainer_values& trainer) {
  const entry half = switch_of(top["fp16"]);
  const entry brain = switch_of(top.either({"bf16", "bfloat16"}));
  if (trainer.overrides.precision) {
    half.give_way_to_trainer();
    brain.give_way_to_trainer();
    return trainer.precision;
  }
  if (half.flag(false) && brain.flag(false)) {
    brain.refuse("fp16 is enabled too; keep one of the two");
  }
  if (half.flag(false) || brain.flag(false)) {
    return half.flag(false) ? precision_id::mixed_fp16 : precision_id::mixed_bf16;
  }
  // "auto" in either section lets the trainer choose, unless the file disables what it chose.
  const entry& wanted = trainer.precision == precision_id::mixed_fp16 ? half : brain;
  const bool left_open = (half.is_auto() || brain.is_auto()) && !wanted.is_set();
  return left_open ? trainer.precision : precision_id::fp32;
}

/// Marks the keys of loss scaling as known when they are not used. Unless `quietly`, each that is
/// present gets a note.
inline void skip_loss_scaling(const entry& section, bool quietly) {
  for (const std::string_view key : {"loss_scale", "initial_scale_power", "loss_scale_window",
                                     "hysteresis", "consecutive_hysteresis", "min_loss_scale"}) {
    if (const entry given = section[key]; !quietly) {
      given.no_effect("the precision is not fp16");
    }
  }
}

/// `scaling` is the trainer's setting, which supplies whatever the file leaves open.
inline loss_scaling read_loss_scaling(const entry& section, loss_scaling scaling) {
  const entry fixed = section["loss_scale"];
  if (const double scale = fixed.number(scaling.dynamic ? 0.0 : scaling.initial); scale > 0.0) {
    for (const std::string_view key : {"initial_scale_power", "loss_scale_window", "hysteresis",
                                       "consecutive_hysteresis", "min_loss_scale"}) {
      section[key].no_effect("loss_scale fixes the scale");
    }
    scaling = loss_scaling::fixed(scale);
  } else {
    scaling = scaling.dynamic ? scaling : loss_scaling{};
    if (const entry power = section["initial_scale_power"]; power.is_set()) {
      scaling.initial = std::ldexp(1.0, static_cast<int>(power.whole(0, 0, 126)));
    }
    scaling.window = section["loss_scale_window"].whole(scaling.window, 1, most_schedule_steps);
    scaling.hysteresis =
        static_cast<int>(section["hysteresis"].whole(scaling.hysteresis, 1, 1'000'000'000));
    scaling.consecutive_hysteresis =
        section["consecutive_hysteresis"].flag(scaling.consecutive_hysteresis);
    // A minimum of 0 means none, and the scale must stay a normal float.
    scaling.minimum = std::max(section["min_loss_scale"].number(scaling.minimum), 0x1p-126);
  }
  section.with_key_context([&] { static_cast<void>(loss_scaler{scaling}); });
  return scaling;
}

}  // namespace shardstep::detail::configs
