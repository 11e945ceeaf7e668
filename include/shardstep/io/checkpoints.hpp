#pragma once

// Saving and resuming an optimizer. docs/checkpoint-format.md describes the files.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/zero/sharded_optimizer.hpp>

namespace shardstep {

/// Whatever else the caller needs in order to go on, such as its place in the data. UTF-8.
using checkpoint_metadata = std::map<std::string, std::string>;

/// Every rank passes the same options.
struct save_options {
  /// After this save, only so many of this run's checkpoints remain in the folder; 0 keeps them
  /// all.
  std::size_t keep = 0;
  checkpoint_metadata metadata{};
  /// Keeps the frozen tensors out of the checkpoint. They go in a folder beside it, which is
  /// written only if it does not have the same values already.
  bool frozen_once = false;
  /// Returns at once, and writes on another thread. The next step waits until the arrays are
  /// written, or with `zero_options::snapshot_buffer` only until they are copied.
  bool background = false;
};

/// Every rank passes the same options.
struct load_options {
  /// Whether tensors may have been added, removed, frozen, unfrozen, given more rows or given
  /// another rule since the save. All state that still applies is kept, and the warnings list the
  /// rest. What is new keeps the values that it has, so initialize the weights first.
  bool allow_changes = false;
};

/// What was loaded. It is the same on every rank.
struct loaded_checkpoint {
  std::filesystem::path path;
  /// The optimizer's `step_count()`.
  std::int64_t step = 0;
  checkpoint_metadata metadata;
  /// Damaged checkpoints that were passed over, changes to the model, settings that are not the
  /// saved ones, arrays that had to be rounded, and another run in the same folder. Rank 0 also
  /// prints these to standard error.
  std::vector<std::string> warnings;
};

namespace detail {

std::filesystem::path save_from(engine& optimizer, const std::filesystem::path& folder,
                                const save_options& options);
void finish_saving_from(engine& optimizer);
loaded_checkpoint load_into(engine& optimizer, const std::filesystem::path& path,
                            const load_options& options);
std::optional<loaded_checkpoint> load_latest_into(engine& optimizer,
                                                  const std::filesystem::path& folder,
                                                  const load_options& options);

}  // namespace detail

/// Collective, between steps. Adds a checkpoint to `folder`, which every rank must see, and returns
/// its path. It appears only once all of it is on the disk; if this throws, the optimizer and the
/// earlier checkpoints are as they were. It begins with `finish_saving`.
template <zero_optimizer Optimizer>
std::filesystem::path save_checkpoint(Optimizer& optimizer, const std::filesystem::path& folder,
                                      const save_options& options = {}) {
  return detail::save_from(engine_of(optimizer), folder, options);
}

/// Collective. Waits for the save that is in the background, if there is one. If that failed on any
/// rank, this throws on all, once. The end of the optimizer or of the program waits too, but can
/// only print a failure.
template <zero_optimizer Optimizer>
void finish_saving(Optimizer& optimizer) {
  detail::finish_saving_from(engine_of(optimizer));
}

/// Collective. Restores weights, states, step count, rate, loss scale and rounding seed, whatever
/// the ranks, stage, offload, device and precision that saved them, and drops any gradients. It
/// stands in for `initialize`. Every byte is verified before anything changes.
template <zero_optimizer Optimizer>
loaded_checkpoint load_checkpoint(Optimizer& optimizer, const std::filesystem::path& path,
                                  const load_options& options = {}) {
  return detail::load_into(engine_of(optimizer), path, options);
}

/// Collective. Loads the latest checkpoint in `folder` that is not damaged, or `folder` itself if
/// that is one. Returns nothing if there is none, and throws if there are only damaged ones.
template <zero_optimizer Optimizer>
[[nodiscard]] std::optional<loaded_checkpoint> load_latest_checkpoint(
    Optimizer& optimizer, const std::filesystem::path& folder, const load_options& options = {}) {
  return detail::load_latest_into(engine_of(optimizer), folder, options);
}

/// The checkpoints in a folder, the latest first, without verifying them. Not collective.
[[nodiscard]] std::vector<std::filesystem::path> list_checkpoints(
    const std::filesystem::path& folder);

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_IO)
#include <shardstep/io/detail/load_checkpoint.ipp>
#include <shardstep/io/detail/save_checkpoint.ipp>
#endif
