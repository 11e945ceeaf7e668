#pragma once

// A folder of checkpoints: their names, their order, and which may be removed.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <vector>

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/detail/file/folders.hpp>
#include <shardstep/detail/file/locked_file.hpp>
#include <shardstep/io/detail/manifest.hpp>

namespace shardstep::detail {

inline constexpr std::string_view draft_suffix = ".partial";
inline constexpr std::string_view frozen_prefix = "frozen-";

/// Saves are numbered, because the step count can stand still or go back.
inline std::string checkpoint_name(std::size_t serial, std::size_t step) {
  return concat("checkpoint-", padded(serial, 6), "-step-", step);
}

/// The number after the first `word`, or 0.
inline std::size_t number_following(std::string_view name, std::string_view word) {
  const std::size_t at = name.find(word);
  std::size_t number = 0;
  if (at != std::string_view::npos) {
    std::from_chars(name.data() + at + word.size(), name.data() + name.size(), number);
  }
  return number;
}

/// Whether `name` is exactly one that `checkpoint_name` gives.
inline bool is_checkpoint_name(std::string_view name) {
  const std::size_t serial = number_following(name, "checkpoint-");
  return serial < largest_json_count &&
         name == checkpoint_name(serial, number_following(name, "-step-"));
}

struct listed_checkpoint {
  std::size_t serial;
  std::string path;
  bool is_draft;
};

/// All in `folder` that is named exactly as we name things, the latest first. A folder that is not
/// there has none, unless it lies behind a broken link.
inline std::vector<listed_checkpoint> checkpoints_in(const std::string& folder) {
  refuse_broken_link(folder);
  std::vector<listed_checkpoint> all;
  for (const std::string& name :
       is_present(folder) ? names_in(folder) : std::vector<std::string>{}) {
    const bool is_draft = name.ends_with(draft_suffix);
    if (is_checkpoint_name(name.substr(0, name.size() - (is_draft ? draft_suffix.size() : 0)))) {
      all.push_back({number_following(name, "checkpoint-"), path_in(folder, name), is_draft});
    }
  }
  std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) {
    return std::tie(a.serial, a.path) > std::tie(b.serial, b.path);
  });
  return all;
}

inline bool is_checkpoint(const std::string& path) {
  return is_present(path_in(path, manifest_name));
}

inline std::string frozen_folder_in(const std::string& folder, std::uint64_t digest) {
  return path_in(folder, concat(frozen_prefix, to_hex(digest)));
}

/// Only the draft of a save in the background has these.
inline std::string receipt_name(std::size_t part) { return "receipt-" + padded(part, 5); }
inline bool is_receipt(std::string_view name) {
  return name == receipt_name(number_following(name, "-"));
}

inline bool is_checkpoint_file(std::string_view name) {
  const std::size_t array = name.starts_with("state") ? number_following(name, "state") + 1 : 0;
  const std::size_t part = number_following(name, "-");
  return name == manifest_name || name == part_file_name(array, part) ||
         name == part_file_name(moments_array, part) || name == part_file_name(ema_array, part) ||
         is_receipt(name) || name == concat(receipt_name(part), draft_suffix);
}

/// Removes our files from a checkpoint, and then its folder unless someone else has put a file
/// there. Links are not ours, and are never followed.
inline void remove_checkpoint(const std::string& checkpoint) {
  std::error_code ignored;
  if (!is_directory(std::filesystem::symlink_status(checkpoint, ignored))) {
    return;
  }
  std::vector<std::string> names = names_in(checkpoint);
  std::sort(names.begin(), names.end());  // The manifest first, so that the rest is never listed.
  for (const std::string& name : names) {
    const std::string path = path_in(checkpoint, name);
    if (is_checkpoint_file(name) &&
        is_regular_file(std::filesystem::symlink_status(path, ignored)) &&
        unlink(path.c_str()) != 0) {
      fail_on_file("remove", path);
    }
  }
  rmdir(checkpoint.c_str());
}

/// What cannot be removed is no reason to fail a save.
template <class Remove>
void tidy_up(Remove remove) {
  try {
    remove();
  } catch (const std::exception& failure) {
    print_line(concat(failure.what(), ". Saving goes on, but old files remain."));
  }
}

/// The first of a checkpoint's files that is missing or of the wrong size; empty if none is.
inline std::string first_incomplete_file(const std::string& checkpoint, const manifest& saved) {
  for (const auto& [name, file] : saved.files) {
    if (std::error_code fault;
        std::filesystem::file_size(path_in(checkpoint, name), fault) != file.bytes) {
      return path_in(checkpoint, name);
    }
  }
  return {};
}

/// The run of an optimizer that has loaded `saved`. A checkpoint that names no run stands for one
/// itself, so that every job that resumes from it is the same run.
inline run_identity run_that_follows(const manifest& saved) {
  if (saved.run.id != 0) {
    return saved.run;
  }
  std::string sums;
  for (const auto& [name, file] : saved.files) {
    sums += to_hex(file.checksums.back());
  }
  return {xxh3(as_bytes(std::span{sums})) | 1U, true};
}

/// Checkpoints that name no run cannot be told apart, so they count for any run that began in one.
inline bool is_of_run(const manifest& saved, run_identity run) {
  return saved.run.id == run.id || (saved.run.id == 0 && run.began_unnamed);
}

inline bool of_same_training(const manifest& a, const manifest& b) {
  return describe_rules(a.groups) == describe_rules(b.groups) &&
         std::equal(a.tensors.begin(), a.tensors.end(), b.tensors.begin(), b.tensors.end(),
                    [](const auto& x, const auto& y) {
                      return x.first == y.first && x.second.shape == y.second.shape &&
                             x.second.frozen == y.second.frozen;
                    });
}

/// The latest checkpoint that another run saved, among the latest `most`. Empty if there is none.
inline std::string checkpoint_of_another_run(const std::string& folder, run_identity run,
                                             std::size_t most) {
  for (const listed_checkpoint& listed : checkpoints_in(folder)) {
    try {
      if (!listed.is_draft && most > 0) {
        --most;
        if (!is_of_run(parse_manifest(read_manifest_text(listed.path), listed.path), run)) {
          return listed.path;
        }
      }
    } catch (const io_error&) {  // NOLINT(bugprone-empty-catch): there is no telling whose it is
    }
  }
  return {};
}

inline std::string describe_sharing(const std::string& folder, const std::string& other) {
  return concat("shardstep: the folder '", folder, "' is shared with another run, which saved '",
                other, "'");
}

/// The same for a checkpoint however its folder is spelled.
inline std::string key_of_checkpoint(const std::string& path) {
  return path_in(identity_of(parent_of(path)), std::filesystem::path(path).filename().string());
}

/// It changes when any file of a checkpoint is added, removed or written to.
inline std::string stamp_of_folder(const std::string& checkpoint) {
  std::string stamp = key_of_checkpoint(checkpoint);
  for (const std::string& name :
       is_checkpoint(checkpoint) ? names_in(checkpoint) : std::vector<std::string>{}) {
    std::error_code unreadable;  // That shows in the values.
    const std::string file = path_in(checkpoint, name);
    stamp +=
        concat("\n", name, " ", std::filesystem::file_size(file, unreadable), " ",
               static_cast<std::int64_t>(
                   std::filesystem::last_write_time(file, unreadable).time_since_epoch().count()));
  }
  return stamp;
}

/// Whether any checkpoint in `folder`, under any name, may need these frozen weights.
inline bool needs_frozen_weights(const std::string& folder, std::uint64_t digest) {
  return std::ranges::any_of(names_in(folder), [&](const std::string& name) {
    const std::string path = path_in(folder, name);
    try {
      return path != frozen_folder_in(folder, digest) && is_checkpoint(path) &&
             parse_manifest(read_manifest_text(path), path).frozen_digest == digest;
    } catch (const io_error&) {
      return true;
    }
  });
}

/// Removes what is older than this run's last `keep` complete checkpoints. Those of another run,
/// model or rule, and those that this release cannot read for any reason but damage, are left
/// alone. `damaged` has the key of each checkpoint that a load has found damaged. Frozen
/// weights go with the last checkpoint that needed them.
inline void keep_last(const std::string& folder, std::size_t keep, const manifest& latest,
                      const std::vector<std::string>& damaged) {
  std::size_t kept = 0;
  for (const listed_checkpoint& listed : checkpoints_in(folder)) {
    bool is_complete = false;
    std::optional<std::uint64_t> frozen;
    try {
      const manifest saved = parse_manifest(read_manifest_text(listed.path), listed.path);
      if (!is_of_run(saved, latest.run) || !of_same_training(saved, latest)) {
        continue;
      }
      frozen = saved.frozen_digest;
      is_complete = !listed.is_draft && first_incomplete_file(listed.path, saved).empty() &&
                    std::ranges::find(damaged, key_of_checkpoint(listed.path)) == damaged.end();
    } catch (const damaged_file_error&) {
      is_complete = false;
    } catch (const io_error&) {
      continue;
    }
    if (kept == keep) {
      tidy_up([&] {
        remove_checkpoint(listed.path);
        if (frozen && frozen != latest.frozen_digest && !needs_frozen_weights(folder, *frozen)) {
          remove_checkpoint(frozen_folder_in(folder, *frozen));
        }
      });
    } else if (is_complete) {
      ++kept;
    }
  }
}

/// The next checkpoint of a folder, under a name that nothing loads. It holds the folder's lock, so
/// any other draft there was left by a save that was killed.
class checkpoint_draft {
 public:
  checkpoint_draft(const std::string& folder, std::int64_t step)
      : opened_(make_and_open(folder)), lock_(path_in(folder, ".shardstep-lock")) {
    if (!lock_.is_held() || !try_to_lock(opened_.get())) {
      fail("another job is saving in '", folder, "'; give each job a folder of its own");
    }
    std::size_t last = 0;
    for (const listed_checkpoint& listed : checkpoints_in(folder)) {
      if (listed.is_draft) {
        tidy_up([&] { remove_checkpoint(listed.path); });
      }
      last = std::max(last, listed.serial);  // A rank of the killed job may still be writing.
    }
    path_ = path_in(folder, checkpoint_name(last + 1, static_cast<std::size_t>(step)));
    if (mkdir(draft_of(path_).c_str(), 0777) != 0) {
      fail_on_file("make the folder", draft_of(path_));
    }
  }

  checkpoint_draft(const checkpoint_draft&) = delete;
  checkpoint_draft& operator=(const checkpoint_draft&) = delete;
  ~checkpoint_draft() {
    if (!is_left_) {
      tidy_up([&] { remove_checkpoint(draft_of(path_)); });
    }
    flock(opened_.get(), LOCK_UN);  // A child that was forked meanwhile shares the descriptor.
  }

  static std::string draft_of(const std::string& checkpoint) {
    return concat(checkpoint, draft_suffix);
  }

  /// Where the checkpoint will be.
  [[nodiscard]] const std::string& path() const { return path_; }

  /// Without this, the destructor removes a draft that has not become a checkpoint.
  void leave_in_place() { is_left_ = true; }

 private:
  static int make_and_open(const std::string& folder) {
    make_folders(folder);
    return open_folder(folder);
  }

  /// NFS and Lustre share only the locks of regular files between hosts. The folder itself is
  /// locked too, because that is the lock that jobs of the first releases take.
  owned_descriptor opened_;
  locked_file lock_;
  std::string path_;
  bool is_left_ = false;
};

}  // namespace shardstep::detail
