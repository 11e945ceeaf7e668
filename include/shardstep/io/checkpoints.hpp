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
};

/// What was loaded. It is the same on every rank.
struct loaded_checkpoint {
  std::filesystem::path path;
  /// The optimizer's `step_count()`.
  std::int64_t step = 0;
  checkpoint_metadata metadata;
  /// Damaged checkpoints that were passed over, settings that are not the saved ones, arrays that
  /// had to be rounded, and another run in the same folder. Rank 0 also prints these to standard
  /// error.
  std::vector<std::string> warnings;
};

namespace detail {

std::filesystem::path save_from(engine& optimizer, const std::filesystem::path& folder,
                                const save_options& options);
loaded_checkpoint load_into(engine& optimizer, const std::filesystem::path& path);
std::optional<loaded_checkpoint> load_latest_into(engine& optimizer,
                                                  const std::filesystem::path& folder);

}  // namespace detail

/// Collective, between steps. Adds a checkpoint to `folder`, which every rank must see, and returns
/// its path. It appears only once all of it is on the disk; if this throws, the optimizer and the
/// earlier checkpoints are as they were.
template <zero_optimizer Optimizer>
std::filesystem::path save_checkpoint(Optimizer& optimizer, const std::filesystem::path& folder,
                                      const save_options& options = {}) {
  engine_of(optimizer).files.before_saving(engine_of(optimizer).formats().working);
  return detail::save_from(engine_of(optimizer), folder, options);
}

/// Collective. Restores weights, states, step count, rate, loss scale and rounding seed, whatever
/// the ranks, stage, offload, device and precision that saved them, and drops any gradients. It
/// stands in for `initialize`. Every byte is verified before anything changes.
template <zero_optimizer Optimizer>
loaded_checkpoint load_checkpoint(Optimizer& optimizer, const std::filesystem::path& path) {
  loaded_checkpoint loaded = detail::load_into(engine_of(optimizer), path);
  engine_of(optimizer).files.after_loading({});
  return loaded;
}

/// Collective. Loads the latest checkpoint in `folder` that is not damaged, or `folder` itself if
/// that is one. Returns nothing if there is none, and throws if there are only damaged ones.
template <zero_optimizer Optimizer>
[[nodiscard]] std::optional<loaded_checkpoint> load_latest_checkpoint(
    Optimizer& optimizer, const std::filesystem::path& folder) {
  std::optional<loaded_checkpoint> loaded = detail::load_latest_into(engine_of(optimizer), folder);
  if (loaded) {
    engine_of(optimizer).files.after_loading({});
  }
  return loaded;
}

/// The checkpoints in a folder, the latest first, without verifying them. Not collective.
[[nodiscard]] std::vector<std::filesystem::path> list_checkpoints(
    const std::filesystem::path& folder);

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_IO)
#include <shardstep/io/detail/load_checkpoint.ipp>
#include <shardstep/io/detail/save_checkpoint.ipp>
#endif
