#pragma once

// Saving: what a checkpoint is to hold, and what is done before and after it is written.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/io/checkpoints.hpp>
#include <shardstep/io/detail/frozen_folder.hpp>
#include <shardstep/io/detail/pending_checkpoint.hpp>
#include <shardstep/io/detail/run_settings.hpp>

namespace shardstep::detail {

inline manifest describe_state(const checkpoint_access& state, const save_options& options) {
  const placement& places = state.places();
  manifest described{{}, state.progress(), options.metadata, places.world_size};
  for (std::size_t group = 0; group < state.optimizer.rules().size(); ++group) {
    described.groups.push_back({state.optimizer.rules()[group].summary(),
                                std::string{format_name(state.states.format_of_group(group))},
                                initial_lr_of(state, group)});
  }
  described.weights_type = state.exact_weights_type();
  described.run = state.history().run;
  described.settings = settings_of(state);
  described.settings[group_setting] = concat(state.topology().sum_group);
  for (const tensor_id tensor : places.model.tensors()) {
    const tensor_spec& spec = places.model.tensor(tensor);
    described.tensors[spec.name] = {
        spec.shape,
        spec.frozen,
        places.offset_in_bucket(tensor),
        places.slice(places.segment_of(tensor), places.bucket_of(tensor)).size(),
        {spec.lr_factor, spec.decay_factor},
        spec.group,
        spec.frozen ? 0 : state.turns.missed_steps(tensor),
        describe(spec.matrix),
        spec.keep_fp32,
        options.frozen_once && spec.frozen &&
            places.model.unit_of(tensor) != state.optimizer.files.changing_unit};
  }
  return described;
}

inline void check_savable(const checkpoint_access& state, const std::string& folder,
                          const checkpoint_metadata& metadata) {
  state.require_an_optimizer("save a checkpoint");
  require_a_path(folder, "save");
  state.weights.require_initialized("save");
  state.require_own_weights("save");
  if (state.gradients.under_way()) {
    fail(
        "cannot save in the middle of a step, whose gradients would be lost; call step or "
        "discard_gradients first");
  }
  for (const auto& [key, value] : metadata) {
    if (!is_utf8(key) || !is_utf8(value)) {
      fail("the metadata ", in_quotes(key), " is not UTF-8; encode it, as hexadecimal say");
    }
  }
}

/// Collective. Whether `path` is a sound folder of these frozen weights. An optimizer reads all of
/// it once, and again only if its files have changed.
inline bool has_frozen_weights(const checkpoint_access& state, const std::string& path,
                               std::uint64_t digest) {
  const auto if_unchanged = [&] {
    return stamp_of_folder(path) == state.history().sound_frozen_folder ? path : "";
  };
  if (!state.from_first_rank(if_unchanged).empty()) {
    return true;
  }
  try {
    const manifest frozen = read_manifest(state, path);
    verified_plan(state, path, frozen, found_tensors(state.model().tensors().size()),
                  {weights_array});
    return frozen.frozen_digest == digest;
  } catch (const damaged_file_error&) {
    return false;
  }
}

/// Collective. Makes sure that `folder` has the tensors which are apart, and notes their digest.
inline void save_frozen_weights(const checkpoint_access& state, const std::string& folder,
                                manifest& saved) {
  const std::uint64_t digest = digest_of_frozen(state, saved);
  saved.frozen_digest = digest;
  const std::string path = frozen_folder_in(folder, digest);
  if (!has_frozen_weights(state, path, digest)) {
    manifest frozen{.groups = {{{"frozen", 0}}},
                    .progress = {},
                    .metadata = {},
                    .parts = saved.parts,
                    .frozen_digest = digest};
    for (const auto& [name, tensor] : saved.tensors) {
      if (tensor.is_apart) {
        frozen.tensors[name] = {tensor.shape, true, tensor.offset, tensor.part_size};
      }
    }
    const auto replace = [&](const std::string& drafted, const manifest& /*whole*/) {
      remove_checkpoint(path);
      if (is_present(path)) {  // It is a link, or has files that are not ours to remove.
        publish(path, concat(path, "-before-", std::filesystem::path(drafted).filename().string()));
      }
      publish(checkpoint_draft::draft_of(drafted), path);
    };
    pending_checkpoint pending(state, folder, std::move(frozen), replace);
    pending.write(state);
    pending.finish(state);
  }
  note_as_sound(state, path);
}

/// Collective. Does nothing unless a save is in the background.
inline void finish_pending(const checkpoint_access& state) {
  std::unique_ptr<pending_checkpoint> pending(
      static_cast<pending_checkpoint*>(state.saving().release()));
  if (pending && pending->is_in_forked_child()) {
    never_destroy(pending);
  } else if (pending) {
    pending->finish(state);
  }
}

/// Collective. Returns the new checkpoint's path.
inline std::string write_checkpoint(const checkpoint_access& state, const std::string& folder,
                                    const save_options& options) {
  finish_pending(state);
  if (run_identity& run = state.history().run; run.id == 0) {
    std::uint64_t drawn = 0;
    state.on_first_rank([&] {
      std::random_device entropy;
      drawn = std::uniform_int_distribution<std::uint64_t>{1}(entropy);
    });
    run.id = from_each_rank(state, drawn)[0];
  }
  manifest saved;
  std::string whole_folder;
  state.ranks.all_or_none([&] {
    check_savable(state, folder, options.metadata);
    saved = describe_state(state, options);
    // The program may have changed its working directory by the time that a thread gets to it.
    whole_folder = options.background ? absolute_path(folder) : folder;
  });
  if (std::ranges::any_of(saved.tensors, [](const auto& each) { return each.second.is_apart; })) {
    save_frozen_weights(state, folder, saved);
  }

  const auto publish_and_tidy = [folder = whole_folder, keep = options.keep,
                                 damaged = state.history().damaged](const std::string& path,
                                                                    const manifest& whole) {
    const std::string other = checkpoint_of_another_run(folder, whole.run, 1);
    publish(checkpoint_draft::draft_of(path), path);
    if (!other.empty()) {
      print_line(concat(describe_sharing(folder, other),
                        "; its checkpoints are left alone, but a resume takes the latest of either "
                        "run, so give each job a folder of its own"));
    }
    if (keep > 0) {
      tidy_up([&] { keep_last(folder, keep, whole, damaged); });
    }
  };
  auto pending =
      std::make_unique<pending_checkpoint>(state, whole_folder, std::move(saved), publish_and_tidy);
  std::string path = path_in(folder, pending->name());
  if (options.background) {
    pending->write_in_background(state);
    state.saving() = std::move(pending);
  } else {
    pending->write(state);
    pending->finish(state);
  }
  return path;
}

SHARDSTEP_DETAIL_BODY std::filesystem::path save_from(engine& optimizer,
                                                      const std::filesystem::path& folder,
                                                      const save_options& options) {
  optimizer.files.before_saving();
  const std::string normal = normal_path(folder);
  std::uint64_t arguments =
      checksum(concat(normal, options.frozen_once ? "+" : "-", options.background ? "+" : "-"),
               options.keep);
  for (const auto& [key, value] : options.metadata) {
    arguments = checksum(value, checksum(key, arguments));
  }
  const checkpoint_access state(optimizer);
  const profiler_range range = state.mark_saving();
  return state.ranks.call({operation::save, 0, arguments},
                          [&] { return write_checkpoint(state, normal, options); });
}

SHARDSTEP_DETAIL_BODY void finish_saving_from(engine& optimizer) {
  const checkpoint_access state(optimizer);
  state.ranks.call({operation::finish_saving}, [&] { finish_pending(state); });
}

}  // namespace shardstep::detail
