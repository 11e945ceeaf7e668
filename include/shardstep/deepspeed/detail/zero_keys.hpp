#pragma once

// Reads the section "zero_optimization": the stage, offload, replicas, and the sizes of buffers.

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <string>
#include <string_view>

#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/deepspeed/detail/optimizer_keys.hpp>
#include <shardstep/deepspeed/grouped_config.hpp>
#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/detail/geometry/option_checks.hpp>
#include <shardstep/zero/tensor_spec.hpp>

namespace shardstep::detail::configs {

/// The oldest spelling is `"zero_optimization": true`, for stage 1.
inline zero_stage read_stage(const entry& section, const deepspeed::trainer_values& trainer) {
  // Always look "stage" up, so that it is a known key and can be suggested for a misspelling.
  const entry member = section.members()["stage"];
  const entry stage = section.is_object() ? member : section;
  if (trainer.overrides.stage) {
    stage.give_way_to_trainer();
  }
  if (trainer.overrides.stage || stage.is_auto()) {
    return trainer.stage;
  }
  if (stage.is("true") || stage.is("false")) {
    return zero_stage{stage.is("true") ? 1 : 0};
  }
  return zero_stage{static_cast<int>(stage.whole(0, 0, 3))};
}

/// What "offload_optimizer" or "offload_param" asks for.
struct offload_request {
  entry section;
  tier where = tier::device;
  std::string folder{};
};

/// `section` may be an object, the name of a device, or, in old configs, true for the CPU.
inline offload_request read_request(const entry& section, tier automatic,
                                    const std::string& usual_folder) {
  constexpr std::array<std::string_view, 3> devices{"none", "cpu", "nvme"};  // In `tier`'s order.
  const entry device = section.is_object() ? section["device"] : section;
  offload_request request{section, device.is_auto() ? automatic : tier::device, usual_folder};
  if (device.is("true") || device.is("1")) {
    request.where = tier::host;
  } else if (device.is_set() && !device.is("false") && !device.is("0")) {
    request.where = static_cast<tier>(device.choice(devices));
  }
  if (const entry path = section.members()["nvme_path"]; request.where == tier::disk) {
    request.folder = path.text(usual_folder);
  } else {
    path.no_effect("the device is not nvme");
  }
  if (const entry pin = section.members()["pin_memory"]; request.where == tier::device) {
    pin.no_effect("nothing is offloaded");
  } else if (pin.is_set() && !pin.is("true")) {
    pin.no_effect("a GPU rank pins its host memory whenever it can");
  }
  return request;
}

inline void read_offload(const entry& zero, const deepspeed::trainer_values& trainer,
                         deepspeed::grouped_config& out) {
  offload_options& offload = out.options.offload;
  const entry for_states = zero.either({"offload_optimizer", "cpu_offload"});
  const entry for_weights =
      zero.either({"offload_param", "cpu_offload_param", "cpu_offload_params"});
  if (trainer.overrides.offload) {
    for_states.give_way_to_trainer();
    for_weights.give_way_to_trainer();
    if (!out.stage.shards_weights()) {
      offload.weights = offload.gradients = tier::device;
    }
    zero["stage"].with_key_context([&] { check_offload(offload, out.stage); });
    return;
  }

  offload_request states{for_states};
  offload_request weights{for_weights};
  if (out.stage.shards_states()) {
    states = read_request(for_states, offload.states, offload.folder);
  } else {
    for_states.no_effect("it acts from stage 1");
  }
  if (out.stage.shards_weights()) {
    weights = read_request(for_weights, offload.weights, offload.folder);
  } else {
    for_weights.no_effect("it acts at stage 3 only");
  }

  const auto report_dropped = [](const entry& key, tier trainers, tier chosen) {
    if (!key.is_present() && trainers > chosen) {
      key.note(R"(left out, so the trainer's offload is not used; write "auto" to use it)");
    }
  };
  offload.states = std::max(states.where, weights.where);
  offload.weights = weights.where;
  report_dropped(for_states, trainer.options.offload.states, offload.states);
  report_dropped(for_weights, trainer.options.offload.weights, offload.weights);
  offload.gradients = weights.where == tier::disk ? tier::disk : tier::device;
  if (weights.where > states.where) {
    for_weights.note(
        "the optimizer's states go there too, since they are never nearer than weights");
  }
  if (offload.states != tier::disk) {
    return;
  }
  const bool names_one = states.where == tier::disk && for_states.members()["nvme_path"].is_set();
  const offload_request& chosen = names_one || weights.where != tier::disk ? states : weights;
  if (chosen.folder.empty()) {
    chosen.section.refuse(R"(offloading to nvme needs a folder; add "nvme_path")");
  }
  offload.folder = chosen.folder;
  if (weights.where == tier::disk && weights.folder != chosen.folder) {
    for_weights.members()["nvme_path"].no_effect("all files go to offload_optimizer's folder");
  }
}

/// A count of elements. Users write 1e14, or even 1e30, for no limit.
inline std::size_t elements_in(const entry& given) {
  return static_cast<std::size_t>(std::min(given.number(0.0), static_cast<double>(most_elements)));
}

/// A size that is missing or "auto" keeps the trainer's value. DeepSpeed's defaults would not do:
/// they are meant for single tensors, and we move whole units.
inline void read_buffers(const entry& zero, deepspeed::grouped_config& out) {
  zero_options& options = out.options;
  const std::size_t element_bytes = parameter_bytes::of(out.precision, 0).weight;
  options.overlap = zero["overlap_comm"].flag(options.overlap);
  if (const entry size = zero["reduce_bucket_size"]; size.is_set()) {
    options.reduce_buffer_bytes = elements_in(size) * element_bytes;
  }

  const auto at_stage_3 = [&](std::string_view key, auto& option, std::size_t unit) {
    const entry size = zero.either({concat("stage3_", key), key});
    if (!out.stage.shards_weights()) {
      size.no_effect("it acts at stage 3 only");
    } else if (size.is_set()) {
      option = elements_in(size) * unit;
    }
  };
  at_stage_3("prefetch_bucket_size", options.prefetch_bytes, element_bytes);
  at_stage_3("param_persistence_threshold", options.buckets.largest_resident_unit, 1);
  at_stage_3("model_persistence_threshold", options.buckets.resident_total, 1);
}

/// DeepSpeed's default of -1 shards over all ranks.
inline void read_replicas(const entry& size, const deepspeed::trainer_values& trainer,
                          deepspeed::grouped_config& out) {
  if (trainer.overrides.replicas) {
    size.give_way_to_trainer();
  } else if (size.is_set() && !size.is_negative() && !size.is("0")) {
    size.tolerate(
        [&] {
          const auto shards = static_cast<int>(size.whole(1, 1, INT_MAX));
          if (trainer.ranks % shards == 0) {
            out.options.replicas = trainer.ranks / shards;
          } else {
            size.no_effect(concat("it does not divide the ", trainer.ranks,
                                  trainer.ranks == 1 ? " rank" : " ranks"));
          }
        },
        "it has no effect");
  }
}

/// `out` must already hold the precision and the trainer's options.
inline void read_zero(const entry& section, const deepspeed::trainer_values& trainer,
                      deepspeed::grouped_config& out) {
  out.stage = read_stage(section, trainer);
  read_offload(section.members(), trainer, out);
  read_buffers(section.members(), out);
  read_replicas(section.members()["mics_shard_size"], trainer, out);
}

}  // namespace shardstep::detail::configs
