#pragma once

// Frozen weights that are saved once. They lie beside the checkpoints in a folder of the same
// format, which is named for a digest of their values. See docs/checkpoint-format.md.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <numeric>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/checkpoint_reader.hpp>

namespace shardstep::detail {

/// This rank's share of a tensor's digest. That is a sum over its blocks, which no slice divides,
/// so it is the same for any number of ranks.
inline std::uint64_t own_digest(const checkpoint_access& state, tensor_id tensor) {
  const tensor_spec& spec = state.model().tensor(tensor);
  const std::string title = spec.name + spec.shape.text();
  const std::uint64_t of_title = xxh3(as_bytes(std::span{title}));
  std::uint64_t sum = state.is_first_rank() ? of_title : 0;
  value_buffer buffer;
  const index_range mine = state.split().slice_of(tensor, state.split().rank());
  for_each_chunk(mine, values_per_copy, [&](index_range part) {
    const std::span<float> values = buffer.values(part.size());
    state.weights.arrays.read({tensor, part}, values);
    for_each_chunk(part, block_size, [&](index_range block) {
      const std::array<std::uint64_t, 3> words{
          of_title, block.begin,
          xxh3(as_bytes(values.subspan(block.begin - part.begin, block.size())))};
      sum += xxh3(as_bytes(std::span{words}));
    });
  });
  return sum;
}

/// Collective. The digest of those of the optimizer's tensors that `saved` has apart. Each is read
/// once, unless it is the caller's, who may change it unseen.
inline std::uint64_t digest_of_frozen(const checkpoint_access& state, const manifest& saved) {
  std::uint64_t mine = 0;
  state.ranks.all_or_none([&] {
    auto& known = state.weights.frozen_digests;
    for (const tensor_id tensor : state.model().tensors()) {
      const tensor_spec& spec = state.model().tensor(tensor);
      const auto stored = saved.tensors.find(spec.name);
      if (stored != saved.tensors.end() && stored->second.is_apart &&
          state.rank() < state.topology().shards) {
        if (!known.contains(tensor) || !spec.frozen || state.weights.arrays.frozen.is_lent()) {
          known[tensor] = own_digest(state, tensor);
        }
        mine += known[tensor];
      }
    }
  });
  const std::vector<std::uint64_t> shares = from_each_rank(state, mine);
  return std::accumulate(shares.begin(), shares.end(), std::uint64_t{0});
}

/// Where the frozen weights of a checkpoint are. A link to a checkpoint leads to its real folder.
inline std::string frozen_folder_beside(const std::string& checkpoint, std::uint64_t digest) {
  std::error_code fault;
  const std::filesystem::path real = std::filesystem::canonical(checkpoint, fault);
  return frozen_folder_in(parent_of(fault ? checkpoint : real.string()), digest);
}

/// Collective. As `verified_plan`, for those of the `found` tensors that `saved` has apart, in the
/// frozen folder at `path`.
inline read_plan verified_frozen_plan(const checkpoint_access& state, const std::string& path,
                                      const manifest& saved, found_tensors found) {
  const manifest frozen = read_manifest(state, path);
  for (const auto*& tensor : found) {
    if (tensor == nullptr || !tensor->second.is_apart) {
      tensor = nullptr;
      continue;
    }
    const auto its = frozen.tensors.find(tensor->first);
    if (frozen.frozen_digest != saved.frozen_digest || its == frozen.tensors.end() ||
        its->second.is_apart || its->second.shape != tensor->second.shape) {
      fail_damaged(path, "it has other frozen weights than its name says");
    }
    tensor = &*its;
  }
  return verified_plan(state, path, frozen, found, {weights_array});
}

/// Collective. Spares the next save from verifying that folder.
inline void note_as_sound(const checkpoint_access& state, const std::string& path) {
  state.on_first_rank([&] { state.history().sound_frozen_folder = stamp_of_folder(path); });
}

/// Collective. The reads that give the optimizer the frozen weights which a checkpoint has apart.
/// It needs none if their folder is lost but it has the same ones already, and then adds a warning.
inline read_plan plan_frozen_weights(const checkpoint_access& state, const std::string& checkpoint,
                                     const manifest& saved, const found_tensors& found,
                                     std::vector<std::string>& warnings) {
  const auto is_apart = [](const auto* its) { return its != nullptr && its->second.is_apart; };
  if (!saved.frozen_digest || std::ranges::none_of(found, is_apart)) {
    return {};
  }
  const std::string path = frozen_folder_beside(checkpoint, *saved.frozen_digest);
  try {
    read_plan plan = verified_frozen_plan(state, path, saved, found);
    note_as_sound(state, path);
    return plan;
  } catch (const damaged_file_error& fault) {
    state.history().sound_frozen_folder.clear();
    // The digest is of the optimizer's tensors by their own names, so it says nothing of others.
    const bool has_some =
        state.weights.is_initialized() &&
        std::ranges::all_of(state.model().tensors(), [&](tensor_id tensor) {
          const auto* its = found[index_of(tensor)];
          return !is_apart(its) || its->first == state.model().tensor(tensor).name;
        });
    if (!has_some || digest_of_frozen(state, saved) != saved.frozen_digest) {
      throw damaged_file_error(concat(
          fault.what(), ". That folder has the checkpoint's frozen weights, and the optimizer has ",
          has_some ? "others" : "none", "; copy the folder along with the checkpoint, or give the ",
          "optimizer the run's own base model with load_weights before it resumes"));
    }
    warnings.push_back(concat("shardstep: the frozen weights in '", path, "' are missing or ",
                              "damaged; going on with the optimizer's own, which are the same"));
    return {};
  }
}

}  // namespace shardstep::detail
