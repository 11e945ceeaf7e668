#include "io/calls.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <utility>

#include <shardstep/io.hpp>
#include <shardstep/io/detail/manifest.hpp>

namespace test {
namespace {

loaded plain(ss::loaded_checkpoint report) {
  return {report.path, report.step, std::move(report.metadata), std::move(report.warnings)};
}

}  // namespace

std::string save(savable& optimizer, const std::string& folder, std::size_t keep,
                 const metadata& extra) {
  return ss::save_checkpoint(optimizer, folder, {keep, extra});
}

void save_in_background(savable& optimizer, const std::string& folder) {
  ss::save_checkpoint(optimizer, folder, {.keep = 1, .background = true});
}

loaded load(savable& optimizer, const std::string& path) {
  return plain(ss::load_checkpoint(optimizer, path));
}

std::optional<loaded> load_latest(savable& optimizer, const std::string& folder) {
  const auto report = ss::load_latest_checkpoint(optimizer, folder);
  return report ? std::optional{plain(*report)} : std::nullopt;
}

matched load_weights(savable& optimizer, const std::string& path, const renamer& rename,
                     bool allow_missing) {
  const ss::loaded_weights report = ss::load_weights(optimizer, path, {rename, allow_missing});
  return {report.missing, report.unused};
}

void export_weights(savable& optimizer, const std::string& file, ss::precision_id type,
                    const renamer& rename) {
  if (type == ss::precision_id::mixed_bf16) {
    ss::export_weights<ss::bf16>(optimizer, file, {rename});
  } else if (type == ss::precision_id::mixed_fp16) {
    ss::export_weights<ss::fp16>(optimizer, file, {rename});
  } else {
    ss::export_weights(optimizer, file, {rename});
  }
}

std::vector<std::string> checkpoints_in(const std::string& folder) {
  const auto paths = ss::list_checkpoints(folder);
  return {paths.begin(), paths.end()};
}

std::uint64_t rounding_seed_of(savable& optimizer) {
  return ss::detail::checkpoint_access(optimizer.engine()).progress().rounding_seed;
}

std::string latest_in(const std::string& folder) { return checkpoints_in(folder).at(0); }

std::string contents_of(const std::string& file) {
  std::ostringstream contents;
  contents << std::ifstream(file, std::ios::binary).rdbuf();
  return contents.str();
}

void write_file(const std::string& file, std::string_view contents) {
  if (!(std::ofstream(file, std::ios::binary) << contents << std::flush)) {
    throw std::runtime_error("cannot write " + file);
  }
}

std::vector<std::string> tree_of(const std::string& folder) {
  std::vector<std::string> paths;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    paths.push_back(entry.path().lexically_relative(folder));
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::string manifest_apart_from_its_run(const std::string& checkpoint) {
  std::string text = contents_of(checkpoint + "/manifest.json");
  const std::string_view before_id = R"("id":")";
  text.erase(text.find(before_id) + before_id.size(), ss::detail::hex_digits);
  return text.substr(ss::detail::checksummed_from);
}

void forge_manifest(const std::string& checkpoint, std::string_view old_text,
                    std::string_view new_text) {
  std::string text = contents_of(checkpoint + "/manifest.json");
  text.replace(text.find(old_text), old_text.size(), new_text);
  text.replace(ss::detail::before_checksum.size(), 16, ss::detail::checksum_of_manifest(text));
  write_file(checkpoint + "/manifest.json", text);
}

std::string state_difference(outcome actual, const outcome& expected) {
  actual.reports = expected.reports;
  actual.gathered_hash = expected.gathered_hash;
  return difference(actual, expected);
}

job short_job(int stage, int ranks) {
  job run = job_at(stage, ranks, ss::precision_id::mixed_fp16);
  run.micro_batches = {1, 1};
  return run;
}

}  // namespace test
