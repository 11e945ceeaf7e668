#pragma once

// The functions of <shardstep/io.hpp> on plain types, so that only one file compiles that header.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "zero/job.hpp"

namespace test {

using metadata = std::map<std::string, std::string>;
using renamer = std::function<std::string(const std::string&)>;

struct loaded {
  std::string path;
  std::int64_t step = 0;
  test::metadata metadata;
  std::vector<std::string> warnings;
};

struct matched {
  std::vector<std::string> missing;
  std::vector<std::string> unused;
};

std::string save(savable& optimizer, const std::string& folder, std::size_t keep = 0,
                 const metadata& extra = {});
/// With one checkpoint kept.
void save_in_background(savable& optimizer, const std::string& folder);
loaded load(savable& optimizer, const std::string& path);
std::optional<loaded> load_latest(savable& optimizer, const std::string& folder);
matched load_weights(savable& optimizer, const std::string& path, const renamer& rename = {},
                     bool allow_missing = false);
void export_weights(savable& optimizer, const std::string& file,
                    ss::precision_id type = ss::precision_id::fp32, const renamer& rename = {});
std::vector<std::string> checkpoints_in(const std::string& folder);

// Helpers.

std::uint64_t rounding_seed_of(savable& optimizer);
std::string latest_in(const std::string& folder);
std::string contents_of(const std::string& file);
void write_file(const std::string& file, std::string_view contents);
/// All files and folders below, relative to it and sorted.
std::vector<std::string> tree_of(const std::string& folder);

/// The text of a manifest, without the run's random id and the checksum that covers it.
std::string manifest_apart_from_its_run(const std::string& checkpoint);

/// Replaces some of a checkpoint's manifest, and gives it the checksum that it then needs.
void forge_manifest(const std::string& checkpoint, std::string_view old_text,
                    std::string_view new_text);

/// `difference`, in what a checkpoint holds.
std::string state_difference(outcome actual, const outcome& expected);

/// Two iterations of AdamW in fp16, whose loss scale moves at each.
job short_job(int stage, int ranks);

}  // namespace test
