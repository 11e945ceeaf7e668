#pragma once

// Reads how much memory and disk space this process can still take.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/core/error.hpp>
#include <shardstep/system/cgroup.hpp>
#include <shardstep/system/os.hpp>
#include <shardstep/system/sizes.hpp>
#include <shardstep/system/thread_limits.hpp>

namespace shardstep {

/// What a limit counts.
enum class resource : std::uint8_t {
  /// Host and pinned memory, and offload files in a folder that is itself memory.
  memory,
  /// Host and pinned memory.
  address_space,
  gpu_memory,
  disk
};

/// One thing that a job must fit in.
struct memory_limit {
  resource kind = resource::memory;
  /// Such as "the cgroup limit in /sys/fs/cgroup/job".
  std::string source{};
  /// Bytes that can still be taken.
  std::size_t available = 0;
  /// How many ranks share those bytes.
  std::size_t ranks = 1;
  /// On one host, ranks whose limits have the same scope share them.
  std::string scope{};
};

namespace detail {

constexpr std::size_t less_or_zero(std::size_t from, std::size_t taken) {
  return from - std::min(from, taken);
}

/// A key that is the same for one folder by whatever path it is reached, as from two containers.
inline std::string identity_of(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? concat(status.st_dev, ":", status.st_ino) : path;
}

inline std::string this_process() {
  return concat("process ", getpid(), " in ", identity_of("/proc/self/ns/pid"));
}

/// What is left of `bytes` after the page tables that would map them, with as much again to spare.
constexpr std::size_t less_page_tables(std::size_t bytes) { return bytes - bytes / 256; }

/// Adds a cgroup's limits, less its use. Caches do not count as used, since the kernel drops them
/// before it kills; files on tmpfs do, and are under none of these keys.
inline void add_cgroup_limits(const std::string& folder, std::vector<memory_limit>& limits) {
  const auto number_in = [&](const char* file) {
    return number_after(read_text(folder + file), "");
  };
  const std::string stat = read_text(folder + "/memory.stat");
  const auto stated = [&](const char* key) { return number_after(stat, key).value_or(0); };
  const auto add = [&](std::optional<std::size_t> limit, const char* file, std::size_t used) {
    // Version 2 writes "max" for no limit, and version 1 a number near 2^63.
    if (limit && *limit < std::size_t{1} << 62U) {
      limits.push_back(
          {.source = concat("the cgroup limit of ", format_bytes(*limit), " in ", folder, file),
           .available = less_page_tables(less_or_zero(*limit, used)),
           .scope = concat("cgroup ", identity_of(folder), file)});
    }
  };
  if (const std::optional<std::size_t> usage = number_in("/memory.usage_in_bytes")) {
    const std::size_t used =
        less_or_zero(*usage, stated("total_active_file ") + stated("total_inactive_file "));
    const std::optional<std::size_t> own = number_in("/memory.limit_in_bytes");
    add(own, "/memory.limit_in_bytes", used);
    // The tightest of all ancestors, some of which a container cannot see.
    if (const auto above = number_after(stat, "hierarchical_memory_limit "); above < own) {
      add(above, "/memory.stat", used);
    }
    return;
  }
  const std::size_t used =
      less_or_zero(number_in("/memory.current").value_or(0),
                   stated("active_file ") + stated("inactive_file ") + stated("slab_reclaimable "));
  add(number_in("/memory.max"), "/memory.max", used);
  add(number_in("/memory.high"), "/memory.high", used);  // Above it, a job all but stops.
}

/// The limits that files under `root` set on this process. Swap is not counted on.
inline std::vector<memory_limit> kernel_memory_limits(const std::string& root) {
  std::vector<memory_limit> limits;
  if (const std::optional<std::size_t> bytes = os::available_memory(root)) {
    limits.push_back({.source = concat("the host's memory (", os::this_system.memory_source, ")"),
                      .available = less_page_tables(*bytes),
                      .scope = "host"});
  }
  for (const std::string& folder : cgroup_folders("memory", root)) {
    add_cgroup_limits(folder, limits);
  }
  return limits;
}

inline std::optional<std::size_t> soft_limit(decltype(RLIMIT_AS) which) {
  rlimit limit{};
  return getrlimit(which, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY
             ? std::optional<std::size_t>{limit.rlim_cur}
             : std::nullopt;
}

inline std::string describe_errno(int code) { return std::generic_category().message(code); }

/// What to do about an error number. `usual` is the advice if the path or its disk is at fault.
inline std::string_view advice_on(int code, std::string_view usual) {
  switch (code) {
    case EMFILE:
      return "raise the limit on open files with ulimit -n, or close some";
    case ENFILE:
      return os::this_system.advice_on_open_files;
    case ENOMEM:
      return "the kernel is short of memory, so leave more of it free";
    default:
      return usual;
  }
}

/// Slurm may enforce `--mem` by polling the job's resident memory, with no cgroup to show for it.
inline std::optional<memory_limit> slurm_memory_limit(std::size_t resident_bytes) {
  const auto count = [](const char* name) {
    return static_cast<std::size_t>(count_in_environment(name).value_or(0));
  };
  const bool per_node = count("SLURM_MEM_PER_NODE") > 0;
  const std::size_t cpus = std::max<std::size_t>(count("SLURM_CPUS_ON_NODE"), 1);
  const std::size_t mib =
      per_node ? count("SLURM_MEM_PER_NODE") : saturating_product(count("SLURM_MEM_PER_CPU"), cpus);
  if (mib == 0) {  // That stands for all of the node's memory.
    return std::nullopt;
  }
  const std::size_t limit = saturating_product(mib, std::size_t{1} << 20U);
  return memory_limit{.source = concat("Slurm's limit of ", format_bytes(limit),
                                       per_node ? " (SLURM_MEM_PER_NODE)" : " (SLURM_MEM_PER_CPU)"),
                      .available = less_or_zero(
                          limit, resident_bytes * static_cast<std::size_t>(local_processes())),
                      .scope = "slurm"};
}

}  // namespace detail

/// Everything that bounds what this process can allocate now, each counted for one rank.
[[nodiscard]] inline std::vector<memory_limit> current_memory_limits() {
  errno = 0;
  const detail::os::process_memory used = detail::os::memory_in_use();
  // With no descriptor to spare, no limit could be read either.
  if (used.address_space == 0 && (errno == EMFILE || errno == ENFILE)) {
    const int cause = errno;
    detail::fail<io_error>("cannot read the limits on memory: ", detail::describe_errno(cause),
                           "; ", detail::advice_on(cause, ""));
  }
  std::vector<memory_limit> limits = detail::kernel_memory_limits("");
  if (const std::optional<memory_limit> slurm = detail::slurm_memory_limit(used.resident)) {
    limits.push_back(*slurm);
  }
  const auto add = [&](decltype(RLIMIT_AS) which, std::size_t taken, const char* source) {
    if (const std::optional<std::size_t> limit = detail::soft_limit(which)) {
      limits.push_back({.kind = resource::address_space,
                        .source = source,
                        .available = detail::less_or_zero(*limit, taken),
                        .scope = detail::this_process()});
    }
  };
  add(RLIMIT_AS, used.address_space, "the address-space limit (ulimit -v)");
  add(RLIMIT_DATA, used.data, "the data-size limit (ulimit -d)");
  return limits;
}

/// What bounds the files in a folder.
struct folder_limits {
  std::vector<memory_limit> limits;
  /// It is on tmpfs or ramfs, so its files take memory.
  bool in_memory = false;
};

/// The limits of `folder`, or of its nearest existing parent if it is yet to be made.
[[nodiscard]] inline folder_limits current_folder_limits(const std::string& folder) {
  std::string existing = folder;
  std::optional<detail::os::file_system> space = detail::os::file_system_of(existing);
  while (!space) {
    if (errno != ENOENT || existing == ".") {
      detail::fail<io_error>("cannot use the folder '", folder,
                             "': ", detail::describe_errno(errno), "; choose another");
    }
    const std::size_t slash = existing.rfind('/');
    existing =
        slash == std::string::npos ? "." : existing.substr(0, std::max<std::size_t>(slash, 1));
    space = detail::os::file_system_of(existing);
  }
  folder_limits found{.limits = {}, .in_memory = space->in_memory};
  struct stat status{};
  if (stat(existing.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) {
    detail::fail<io_error>("cannot use the folder '", folder, "': it is a file; choose another");
  }
  if (const std::optional<std::size_t> free_bytes = space->free_bytes) {
    found.limits.push_back({.kind = resource::disk,
                            .source = detail::concat("the free space in '", folder, "'"),
                            .available = *free_bytes,
                            .scope = detail::concat("disk ", status.st_dev)});
  }
  return found;
}

}  // namespace shardstep
