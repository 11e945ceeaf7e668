#pragma once

// Finds the cgroups, of version 1 or 2, whose limits apply to this process.

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <shardstep/core/text.hpp>
#include <shardstep/system/os/basics.hpp>

namespace shardstep::detail {

/// A small file's text, or nothing if it cannot be read.
inline std::string read_text(const std::string& path) {
  const auto close = [](std::FILE* file) { static_cast<void>(std::fclose(file)); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "re"), close);
  std::string text;
  std::array<char, 4096> chunk{};
  for (std::size_t got = chunk.size(); file && got == chunk.size();) {
    got = std::fread(chunk.data(), 1, chunk.size(), file.get());
    text.append(chunk.data(), got);
  }
  return text;
}

/// The number after `key` and any blanks at the start of a line.
inline std::optional<std::size_t> number_after(std::string_view text, std::string_view key) {
  for (std::string_view line : split(text, '\n')) {
    if (line.starts_with(key)) {
      line.remove_prefix(std::min(line.find_first_not_of(" \t", key.size()), line.size()));
      std::size_t number = 0;
      if (std::from_chars(line.data(), line.data() + line.size(), number).ec == std::errc{}) {
        return number;
      }
    }
  }
  return std::nullopt;
}

inline bool lists(std::string_view comma_separated, std::string_view item) {
  const auto items = split(comma_separated, ',');
  return std::find(items.begin(), items.end(), item) != items.end();
}

/// A path from the mount table, where a space, say, is written \040.
inline std::string unescaped(std::string_view field) {
  std::string path;
  for (std::size_t i = 0; i < field.size(); ++i) {
    unsigned char byte = 0;
    if (field[i] == '\\' && i + 3 < field.size() &&
        std::from_chars(&field[i + 1], &field[i + 3] + 1, byte, 8).ec == std::errc{}) {
      path += static_cast<char>(byte);
      i += 3;
    } else {
      path += field[i];
    }
  }
  return path;
}

/// This process's path in the version 1 hierarchy that has `controller`, or in the version 2
/// hierarchy if `controller` is empty. Lines of `membership` read "id:controllers:path".
inline std::string_view cgroup_path(std::string_view membership, std::string_view controller) {
  for (std::string_view line : split(membership, '\n')) {
    line.remove_prefix(line.find(':') + 1);
    const std::string_view controllers = line.substr(0, line.find(':'));
    if (controllers.size() < line.size() &&
        (controller.empty() ? controllers.empty() : lists(controllers, controller))) {
      return line.substr(controllers.size() + 1);
    }
  }
  return {};
}

/// The folders whose `controller` limits bind this process: its own cgroup and each ancestor, in
/// version 1 and version 2 hierarchies. `root` is put before every path.
inline std::vector<std::string> cgroup_folders(std::string_view controller,
                                               const std::string& root) {
  if (!os::has_cgroups) {
    return {};
  }
  const std::string membership = read_text(root + "/proc/self/cgroup");
  const std::string mounts = read_text(root + "/proc/self/mountinfo");
  std::vector<std::string> folders;
  for (const std::string_view line : split(mounts, '\n')) {
    // id parent device mounted-path mount-point options... - type source controllers
    const auto fields = split(line, ' ');
    if (fields.size() < 10) {
      continue;
    }
    const std::string_view type = fields[fields.size() - 3];
    if (type != "cgroup2" && (type != "cgroup" || !lists(fields.back(), controller))) {
      continue;
    }
    // A container mounts its own cgroup as the top, and hides whatever is above.
    std::string_view path = cgroup_path(membership, type == "cgroup2" ? "" : controller);
    if (const std::string mounted = unescaped(fields[3]); mounted != "/") {
      path = path.starts_with(mounted) ? path.substr(mounted.size()) : "";
    }
    folders.push_back(root + unescaped(fields[4]));
    for (const std::string_view name : split(path, '/')) {
      folders.push_back(concat(folders.back(), "/", name));
    }
  }
  return folders;
}

}  // namespace shardstep::detail
