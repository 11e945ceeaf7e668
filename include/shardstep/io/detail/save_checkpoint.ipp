#pragma once

// Saving: each rank of the first replica writes its own slices into a draft folder, and rank 0 then
// adds the manifest and renames the folder, which makes it a checkpoint.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/detail/file/file_writer.hpp>
#include <shardstep/io/checkpoints.hpp>
#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/checksums.hpp>
#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/io/detail/run_settings.hpp>
#include <shardstep/io/detail/safetensors.hpp>
#include <shardstep/io/detail/same_files.hpp>
#include <shardstep/zero/detail/engine/checkpoint_access.hpp>

namespace shardstep::detail {

inline manifest describe_state(const checkpoint_access& state,
                               const checkpoint_metadata& metadata) {
  const placement& places = state.places();
  manifest described{{}, state.progress(), metadata, places.world_size};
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
        describe(spec.matrix)};
  }
  return described;
}

/// Null for moment blocks.
inline const stored_type* type_named(std::string_view name) {
  return name == stored_fp24.name ? &stored_fp24 : find_stored_type(&stored_type::name, name);
}

inline void add_entry(safetensors_header& header, const std::string& key, const stored_type* type,
                      std::size_t elements) {
  if (type == nullptr) {
    header.add_rows(key, moment_block::count_for(elements), sizeof(moment_block));
  } else if (type == &stored_fp24) {
    header.add_rows(key, elements, type->bytes);
  } else {
    header.add(key, *type, {elements});
  }
}

/// A load would refuse such a weight, and `keep` would trade good checkpoints for that one.
inline void require_loadable(const checkpoint_access& state, tensor_id tensor,
                             std::span<const float> weights) {
  if (const float* large = state.weights.arrays.first_too_large(weights)) {
    fail("cannot save: the weight ", in_quotes(state.model().tensor(tensor).name), " has reached ",
         *large, ", which is not finite in ", format_name(state.optimizer.formats().working),
         "; go back to an earlier checkpoint, or keep these weights with export_weights<float>");
  }
}

/// Writes this rank's slices of one array, even at a stage at which it holds more.
inline stored_file write_part(const checkpoint_access& state, std::size_t array,
                              const std::string& path, const manifest& saved) {
  const partition& split = state.split();
  const auto type_of_tensor = [&](const tensor_spec& spec) -> std::string_view {
    if (array == weights_array) {
      return spec.frozen ? format_name(state.optimizer.formats().working) : saved.weights_type;
    }
    return array == ema_array ? format_name(format::fp32) : saved.groups[spec.group].states_type;
  };
  std::vector<std::pair<piece, const stored_type*>> pieces;
  safetensors_header header;
  for (const tensor_id tensor : split.layout().tensors()) {
    const tensor_spec& spec = split.layout().tensor(tensor);
    const index_range mine = split.slice_of(tensor, split.rank());
    if (!mine.empty() && saved.holds(array, saved.tensors.at(spec.name))) {
      pieces.emplace_back(piece{tensor, mine}, type_named(type_of_tensor(spec)));
      add_entry(header, part_key(spec.name, mine), pieces.back().second, mine.size());
    }
  }
  const std::size_t data_bytes = header.data_bytes();
  const std::string start = std::move(header).finish(path);

  file_writer file(path, start.size() + data_bytes);
  stretch_checksums sums(saved.checksum_bytes);
  const auto append = [&](std::span<const std::byte> bytes) {
    sums.add(bytes);
    file.append(bytes);
  };
  append(as_bytes(std::span{start}));
  value_buffer buffer;
  for (const auto& mine : pieces) {
    for_each_chunk(mine.first.range, values_per_copy, [&](index_range part) {
      const piece source{mine.first.tensor, part};
      if (mine.second == nullptr) {
        const std::vector<moment_block> blocks = state.states.read_blocks(source);
        append(as_bytes(std::span{blocks}));
      } else {
        state.read_own(array, source, buffer.values(part.size()));
        if (array == weights_array) {
          require_loadable(state, source.tensor, buffer.values(part.size()));
        }
        append(buffer.encode(part.size(), *mine.second));
      }
    });
  }
  file.finish();
  return {start.size() + data_bytes, sums.finish()};
}

/// Collective. Adds every rank's file of one array to rank 0's manifest.
inline void gather_files(const checkpoint_access& state, std::size_t array, stored_file mine,
                         manifest& saved) {
  std::vector<std::size_t> sizes;
  std::vector<std::uint64_t> sums;
  state.ranks.communicate([&] {
    sizes = gather_values(state.ranks.ranks(), mine.bytes);
    const std::size_t largest = *std::max_element(sizes.begin(), sizes.end());
    mine.checksums.resize(divide_up(largest, saved.checksum_bytes));
    sums.resize(sizes.size() * mine.checksums.size());
    state.ranks.ranks().all_gather(as_bytes(std::span{mine.checksums}),
                                   as_writable_bytes(std::span{sums}));
  });
  for (std::size_t part = 0; part < saved.parts && state.is_first_rank(); ++part) {
    const auto its = std::span{sums}.subspan(part * mine.checksums.size(),
                                             divide_up(sizes[part], saved.checksum_bytes));
    saved.files[part_file_name(array, part)] = {sizes[part], {its.begin(), its.end()}};
  }
}

inline void publish_checkpoint(const std::string& path, const manifest& saved) {
  const std::string draft = checkpoint_draft::draft_of(path);
  if (const std::string file = first_incomplete_file(draft, saved); !file.empty()) {
    fail_unshared(file);
  }
  const std::string text = format_manifest(saved);
  if (text.size() > longest_json) {
    fail("the manifest of '", path, "' would be ", format_bytes(text.size()), ", and the limit is ",
         format_bytes(longest_json), "; use less metadata, fewer tensors or shorter names");
  }
  file_writer file(path_in(draft, manifest_name), text.size());
  file.append(as_bytes(std::span{text}));
  file.finish();
  sync_folder(draft);
  publish(draft, path);
}

inline void check_savable(const checkpoint_access& state, const std::string& folder,
                          const checkpoint_metadata& metadata) {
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

/// Collective. Returns the new checkpoint's path.
inline std::string write_checkpoint(const checkpoint_access& state, const std::string& folder,
                                    const save_options& options) {
  if (run_identity& run = state.history().run; run.id == 0) {
    std::uint64_t drawn = 0;
    state.on_first_rank([&] {
      std::random_device entropy;
      drawn = std::uniform_int_distribution<std::uint64_t>{1}(entropy);
    });
    run.id = from_each_rank(state, drawn)[0];
  }
  manifest saved;
  state.ranks.all_or_none([&] {
    check_savable(state, folder, options.metadata);
    saved = describe_state(state, options.metadata);
  });
  std::optional<checkpoint_draft> draft;
  const std::string path =
      state.from_first_rank([&] { return draft.emplace(folder, saved.progress.steps).path(); });

  const std::string draft_path = checkpoint_draft::draft_of(path);
  const std::vector<std::size_t> arrays = saved.arrays();
  std::vector<stored_file> mine(arrays.size());
  state.ranks.all_or_none([&] {
    if (state.rank() >= saved.parts) {
      return;
    }
    if (!is_present(draft_path)) {
      refresh_folders(draft_path);
    }
    if (!is_present(draft_path)) {
      fail_unshared(draft_path);
    }
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      mine[i] = write_part(state, arrays[i],
                           path_in(draft_path, part_file_name(arrays[i], state.rank())), saved);
    }
  });
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    gather_files(state, arrays[i], std::move(mine[i]), saved);
  }

  state.on_first_rank([&] {
    const std::string other = checkpoint_of_another_run(folder, saved.run, 1);
    publish_checkpoint(path, saved);
    if (!other.empty()) {
      print_line(concat(describe_sharing(folder, other),
                        "; its checkpoints are left alone, but a resume takes the latest of either "
                        "run, so give each job a folder of its own"));
    }
    if (options.keep > 0) {
      tidy_up([&] { keep_last(folder, options.keep, saved, state.history().damaged); });
    }
    draft.reset();
  });
  return path;
}

SHARDSTEP_DETAIL_BODY std::filesystem::path save_from(engine& optimizer,
                                                      const std::filesystem::path& folder,
                                                      const save_options& options) {
  const std::string normal = normal_path(folder);
  std::uint64_t arguments = checksum(normal, options.keep);
  for (const auto& [key, value] : options.metadata) {
    arguments = checksum(value, checksum(key, arguments));
  }
  const checkpoint_access state(optimizer);
  const profiler_range range = state.mark_saving();
  return state.ranks.call({operation::save, 0, arguments},
                          [&] { return write_checkpoint(state, normal, options); });
}

}  // namespace shardstep::detail
