#pragma once

// Paths and folders. Each change that is made here is synced, so it outlasts a crash of the
// machine.

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/system/descriptor.hpp>
#include <shardstep/system/os.hpp>

namespace shardstep::detail {

/// Gives "run", "./run" and "run/" one spelling. It keeps "..", because after a symbolic link that
/// does not undo the step before it.
inline std::string normal_path(const std::filesystem::path& path) {
  std::filesystem::path normal;
  for (const std::filesystem::path& step : path) {
    if (!step.empty() && step != ".") {
      normal /= step;
    }
  }
  return normal.empty() && !path.empty() ? "." : normal.string();
}

inline std::string absolute_path(const std::string& path) {
  std::error_code fault;
  const std::filesystem::path whole = std::filesystem::absolute(path, fault);
  if (fault) {
    fail_on_file("look for", path, fault.value());
  }
  return normal_path(whole);
}

inline std::string path_in(const std::string& folder, std::string_view name) {
  return concat(folder, folder.ends_with('/') ? "" : "/", name);
}

inline std::string parent_of(const std::string& path) {
  const std::string parent = std::filesystem::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

/// Returns `not_found` if nothing is at `path`. Throws `io_error` if the system cannot tell.
inline std::filesystem::file_type type_of(const std::string& path) {
  std::error_code fault;
  const std::filesystem::file_type type = std::filesystem::status(path, fault).type();
  if (type == std::filesystem::file_type::none) {
    fail_on_file("look for", path, fault.value());
  }
  return type;
}

inline bool is_present(const std::string& path) {
  return type_of(path) != std::filesystem::file_type::not_found;
}

/// Throws `io_error` if `path` leads through a link to nothing, as into a disk that is not mounted.
/// What the caller wanted may well exist, so that must not pass for its absence.
inline void refuse_broken_link(const std::string& path) {
  std::filesystem::path start;
  for (const std::filesystem::path& step : std::filesystem::path(path)) {
    start /= step;
    if (std::error_code ignored; is_symlink(start, ignored) && !is_present(start)) {
      fail_on_file("follow the link", start, ENOENT);
    }
  }
}

inline std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code fault;
  for (std::filesystem::directory_iterator entry(folder, fault), end; !fault && entry != end;
       entry.increment(fault)) {
    names.push_back(entry->path().filename());
  }
  if (fault) {
    fail_on_file("list the folder", folder, fault.value());
  }
  return names;
}

/// Returns a descriptor, which the caller must close.
inline int open_folder(const std::string& folder) {
  const int number = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
  if (number < 0) {
    fail_on_file("open the folder", folder);
  }
  return number;
}

/// Opens each folder on the way to `path`. An NFS client then asks the server whether that folder
/// has changed, and if so forgets the names that it had found missing there.
inline void refresh_folders(const std::string& path) {
  std::filesystem::path folder = ".";
  for (const std::filesystem::path& step : std::filesystem::path(path) / "") {
    const owned_descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0));
    folder /= step;
  }
}

/// Writes a folder's list of names to the disk, if its file system supports that.
inline void sync_folder(const std::string& folder, const owned_descriptor& opened) {
  if (!os::make_durable(opened.get()) && errno != EINVAL) {
    fail_on_file("write the folder", folder);
  }
}
inline void sync_folder(const std::string& folder) {
  sync_folder(folder, owned_descriptor(open_folder(folder)));
}

/// Makes a folder and its parents, unless they exist.
inline void make_folders(const std::string& folder) {
  std::filesystem::path path;
  for (const std::filesystem::path& step : std::filesystem::path(folder)) {
    if (path /= step; !is_present(path)) {
      if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) {
        fail_on_file("make the folder", path);
      }
      sync_folder(parent_of(path));
    }
  }
}

/// Gives a file or folder its final name, atomically. Its contents must be synced already.
inline void publish(const std::string& draft, const std::string& path) {
  const owned_descriptor folder(
      open_folder(parent_of(path)));  // So that it fails before the change.
  if (std::rename(draft.c_str(), path.c_str()) != 0) {
    fail_on_file("give its final name to", draft);
  }
  sync_folder(parent_of(path), folder);
}

}  // namespace shardstep::detail
