#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/detail/file/file_writer.hpp>
#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/checksums.hpp>
#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/io/detail/safetensors.hpp>
#include <shardstep/io/detail/together.hpp>
#include <shardstep/zero/optimizer_state.hpp>

namespace shardstep {

/// The same on every rank.
struct save_options {
  /// After this save, only so many of the folder's checkpoints remain; 0 keeps them all.
  std::size_t keep = 0;
  checkpoint_metadata metadata{};
};

namespace detail {

inline manifest describe_state(const optimizer_state& state, const checkpoint_metadata& metadata) {
  const placement& places = state.members().places();
  manifest described{state.rule(), state.progress(), metadata, state.members().size()};
  described.weights_type = exact_weights_type(state);
  described.states_type = state_storage_name(state.bytes());
  for (const tensor_id tensor : places.model.tensors()) {
    const tensor_spec& spec = places.model.tensor(tensor);
    described.tensors[spec.name] = {
        spec.shape, spec.frozen, places.offset_in_bucket(tensor),
        places.slice(places.segment_of(tensor), places.bucket_of(tensor)).size()};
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

/// Writes this rank's slices of one array, even at a stage at which it holds more.
inline stored_file write_part(optimizer_state& state, std::size_t array, const std::string& path,
                              const manifest& saved) {
  const partition& split = state.members().split();
  const stored_type* frozen_type = type_named(state.working_type());
  const stored_type* trained_type =
      type_named(array == weights_array ? saved.weights_type : saved.states_type);
  std::vector<std::pair<piece, const stored_type*>> pieces;
  safetensors_header header;
  for (const tensor_id tensor : split.layout().tensors()) {
    const tensor_spec& spec = split.layout().tensor(tensor);
    const index_range mine = split.slice_of(tensor, split.rank());
    if (!mine.empty() && (array == weights_array || !spec.frozen)) {
      pieces.emplace_back(piece{tensor, mine}, spec.frozen ? frozen_type : trained_type);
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
        const std::vector<moment_block> blocks = state.read_own_moments(source);
        append(as_bytes(std::span{blocks}));
      } else {
        state.read_own(array, source, buffer.values(part.size()));
        append(buffer.encode(part.size(), *mine.second));
      }
    });
  }
  file.finish();
  return {start.size() + data_bytes, sums.finish()};
}

/// Collective. Adds every rank's file of one array to rank 0's manifest.
inline void gather_files(const team& members, std::size_t array, stored_file mine,
                         manifest& saved) {
  std::vector<std::size_t> sizes;
  std::vector<std::uint64_t> sums;
  members.communicate([&] {
    sizes = gather_values(members.ranks(), mine.bytes);
    const std::size_t largest = *std::max_element(sizes.begin(), sizes.end());
    mine.checksums.resize(divide_up(largest, saved.checksum_bytes));
    sums.resize(sizes.size() * mine.checksums.size());
    members.ranks().all_gather(as_bytes(std::span{mine.checksums}),
                               as_writable_bytes(std::span{sums}));
  });
  for (std::size_t part = 0; part < sizes.size() && is_first_rank(members); ++part) {
    const auto its = std::span{sums}.subspan(part * mine.checksums.size(),
                                             divide_up(sizes[part], saved.checksum_bytes));
    saved.files[saved.file_name(array, part)] = {sizes[part], {its.begin(), its.end()}};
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

inline void check_savable(const optimizer_state& state, const std::string& folder,
                          const checkpoint_metadata& metadata) {
  require_a_path(folder, "save");
  state.require_weights("save");
  state.require_no_gradients("save");
  for (const auto& [key, value] : metadata) {
    if (!is_utf8(key) || !is_utf8(value)) {
      fail("the metadata ", in_quotes(key), " is not UTF-8; encode it, as hexadecimal say");
    }
  }
}

inline std::string save_state(optimizer_state& state, const std::string& folder,
                              const save_options& options) {
  const team& members = state.members();
  std::uint64_t arguments = checksum_of_text(folder, options.keep);
  for (const auto& [key, value] : options.metadata) {
    arguments = checksum_of_text(value, checksum_of_text(key, arguments));
  }
  state.settle();
  members.agree({operation::save, 0, arguments});

  manifest saved;
  together(members, [&] {
    check_savable(state, folder, options.metadata);
    saved = describe_state(state, options.metadata);
  });
  std::optional<checkpoint_draft> draft;
  const std::string path = text_from_first_rank(
      members, [&] { return draft.emplace(folder, saved.progress.steps).path(); });

  const std::string draft_path = checkpoint_draft::draft_of(path);
  const auto rank = static_cast<std::size_t>(members.ranks().rank());
  std::vector<stored_file> mine;
  together(members, [&] {
    if (!is_present(draft_path)) {
      fail_unshared(draft_path);
    }
    for (std::size_t array = 0; array < saved.arrays(); ++array) {
      mine.push_back(
          write_part(state, array, path_in(draft_path, saved.file_name(array, rank)), saved));
    }
  });
  members.require_sound_files();  // What came from offload files may not have been read at all.
  for (std::size_t array = 0; array < mine.size(); ++array) {
    gather_files(members, array, std::move(mine[array]), saved);
  }

  on_first_rank(members, [&] {
    publish_checkpoint(path, saved);
    if (options.keep > 0) {
      tidy_up([&] { keep_last(folder, options.keep, saved); });
    }
    draft.reset();
  });
  return path;
}

}  // namespace detail

/// Collective, between steps. Adds a checkpoint to `folder`, which every rank must see, and returns
/// its path. It appears only once all of it is on the disk; if this throws, the optimizer and the
/// earlier checkpoints are as they were.
template <zero_optimizer Optimizer>
std::filesystem::path save_checkpoint(Optimizer& optimizer, const std::filesystem::path& folder,
                                      const save_options& options = {}) {
  return detail::save_state(*detail::state_of(optimizer), detail::normal_path(folder), options);
}

}  // namespace shardstep
