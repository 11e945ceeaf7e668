#pragma once

// Works out how many threads a rank should use by default.

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include <shardstep/core/text.hpp>
#include <shardstep/system/cgroup.hpp>
#include <shardstep/system/os/basics.hpp>

namespace shardstep {

/// Everything that bounds the automatic thread count.
struct thread_limits {
  /// CPUs that the calling thread may run on.
  int affinity = 1;
  /// CPUs that all ranks on this host share: those online, less any cgroup cpuset or CPU quota.
  int shared_cpus = 1;
  /// OMP_NUM_THREADS or omp_set_num_threads; 0 if neither sets a limit.
  int openmp_threads = 0;
  /// Processes of this job on this host, as its launcher reports them.
  int local_processes = 1;

  /// Threads for each rank, if this process runs `ranks_in_process` of them.
  [[nodiscard]] constexpr int threads_per_rank(int ranks_in_process = 1) const {
    // A launcher that binds each process has already divided the affinity, so only the shared
    // CPUs are divided among processes.
    const int threads = std::min(affinity, shared_cpus / local_processes) / ranks_in_process;
    return std::max(1, openmp_threads > 0 ? std::min(threads, openmp_threads) : threads);
  }
};

namespace detail {

inline int clamp_to_int(long value) { return static_cast<int>(std::min<long>(value, INT_MAX)); }

inline std::optional<long> count_in_environment(const char* name) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only read
  return text == nullptr ? std::nullopt : leading_count(text);
}

/// The number of CPUs in a list such as "0-3,8".
inline std::optional<long> count_cpu_list(std::string_view list) {
  long count = 0;
  for (const std::string_view range : split(list.substr(0, list.find('\n')), ',')) {
    const long first = leading_count(range).value_or(0);
    count += leading_count(range.substr(range.find('-') + 1)).value_or(0) - first + 1;
  }
  return count > 0 ? std::optional{count} : std::nullopt;
}

/// The whole CPUs that one cgroup's quota pays for. Threads beyond that are throttled in turn, and
/// a step waits for its slowest thread, so a fraction rounds down.
inline std::optional<long> quota_cpus(const std::string& folder) {
  std::string text = read_text(folder + "/cpu.max");  // "quota period", or "max period"
  if (text.empty()) {
    text = concat(read_text(folder + "/cpu.cfs_quota_us"), " ",
                  read_text(folder + "/cpu.cfs_period_us"));
  }
  const auto quota = leading_count(text);
  const auto period = leading_count(std::string_view{text}.substr(text.find(' ') + 1));
  return quota && period ? std::optional{std::max(1L, *quota / *period)} : std::nullopt;
}

/// `online`, lowered by every cpuset and CPU quota up the hierarchy under `root`.
inline int shared_cpus(long online, const std::string& root) {
  long cpus = online;
  for (const std::string& folder : cgroup_folders("cpu", root)) {
    cpus = std::min(cpus, quota_cpus(folder).value_or(cpus));
  }
  for (const std::string& folder : cgroup_folders("cpuset", root)) {
    for (const char* file : {"/cpuset.cpus.effective", "/cpuset.effective_cpus"}) {
      cpus = std::min(cpus, count_cpu_list(read_text(folder + file)).value_or(cpus));
    }
  }
  return clamp_to_int(cpus);
}

inline int local_processes() {
  // Open MPI; MPICH and Intel MPI; MVAPICH; torchrun and DeepSpeed; srun, as in "4(x2),3".
  for (const char* name :
       {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE",
        "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"}) {
    if (const auto count = count_in_environment(name)) {
      return clamp_to_int(*count);
    }
  }
  return 1;
}

inline int affinity_cpus(int otherwise) {
#if defined(_OPENMP)
  // Under OMP_PROC_BIND the runtime pins this thread to one CPU, but remembers the whole set.
  if (omp_get_proc_bind() != omp_proc_bind_false) {
    return omp_get_num_procs();
  }
#endif
  return os::bound_cpus().value_or(otherwise);
}

inline int openmp_threads() {
#if defined(_OPENMP)
  return omp_get_max_threads();
#else
  return clamp_to_int(count_in_environment("OMP_NUM_THREADS").value_or(0));
#endif
}

inline int shared_cpus_of_this_process() {
  static const int cpus = shared_cpus(os::cpu_count(), "");
  return cpus;
}

/// Reading the cgroup files allocates, which a step must not, so a program that may need them reads
/// them as it starts. This is a template so that other files, such as the ones built for one ISA,
/// get no start-up code.
template <class Device>
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only for want of a few kilobytes
inline const int shared_cpus_at_start = shared_cpus_of_this_process();

}  // namespace detail

/// The limits in force for the calling thread. The cgroup files are read once per process.
[[nodiscard]] inline thread_limits current_thread_limits() {
  const int shared = detail::shared_cpus_of_this_process();
  return {.affinity = detail::affinity_cpus(shared),
          .shared_cpus = shared,
          .openmp_threads = detail::openmp_threads(),
          .local_processes = detail::local_processes()};
}

}  // namespace shardstep
