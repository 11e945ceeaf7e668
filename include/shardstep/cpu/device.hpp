#pragma once

// The CPU device, `cpu<>`, with its choice of ISA and thread count.

#include <array>
#include <string_view>

#include <shardstep/core/error.hpp>
#include <shardstep/cpu/isa.hpp>
#include <shardstep/system/cpu_features.hpp>
#include <shardstep/system/thread_limits.hpp>

namespace shardstep {
namespace detail {

template <class... Isas>
constexpr bool has_isa(isa_list<Isas...> /*built*/, isa_id id) {
  return ((Isas::id == id) || ...);
}

/// `wanted` if it can run, or the first of `built` that can if `wanted` is automatic.
template <class... Isas>
isa_id choose_isa(isa_list<Isas...> built, isa_id wanted, std::string_view asked_by) {
  if (wanted == isa_id::automatic) {
    for (const isa_id id : std::array{Isas::id...}) {
      if (cpu_supports(id)) {
        return id;
      }
    }
  }
  if (!cpu_supports(wanted)) {
    fail<resource_error>(asked_by, " asks for ", name_of(wanted),
                         ", which this CPU cannot run; choose auto");
  }
  if (!has_isa(built, wanted)) {
    fail<resource_error>(asked_by, " asks for ", name_of(wanted),
                         ", but this device has no such kernels; use cpu<>, and call "
                         "shardstep_add_kernels(<target>) in CMake");
  }
  return wanted;
}

inline void check_threads(int threads) {
  if (threads < 0) {
    fail("threads is ", threads, "; give a positive count, or 0 for automatic");
  }
}

}  // namespace detail

/// The CPU as a device. It owns nothing, and may be copied and shared freely.
template <detail::isa_policy Isa = isa::automatic>
struct cpu {
  static_assert(Isa::id == isa_id::automatic || isa::automatic::candidates::contains<Isa>,
                "shardstep: this ISA is not built: call shardstep_add_kernels(<target>) in CMake "
                "or pass its -m flags, on an architecture that has it");

  /// The most threads that a call may use; 0 takes `current_thread_limits()`.
  int threads = 0;
  /// Overrides both the automatic choice and the environment variable SHARDSTEP_ISA.
  isa_id force_isa = isa_id::automatic;

  /// The ISA that calls will use. Throws `resource_error` if the one asked for cannot run.
  [[nodiscard]] isa_id active_isa() const {
    const typename Isa::candidates built;
    if (force_isa != isa_id::automatic) {
      return detail::choose_isa(built, force_isa, "force_isa");
    }
    if constexpr (Isa::id == isa_id::automatic) {
      return detail::choose_isa(built, detail::isa_from_environment(), "SHARDSTEP_ISA");
    } else {
      return detail::choose_isa(built, Isa::id, "the device's type");
    }
  }

  /// Whether `force_isa` may be `id`: its kernels are built, and this CPU runs them.
  [[nodiscard]] static bool can_run(isa_id id) {
    return id == isa_id::automatic ||
           (detail::has_isa(typename Isa::candidates{}, id) && detail::cpu_supports(id));
  }

  /// The threads that a call on a large tensor will use.
  [[nodiscard]] int thread_count() const { return shared_by(1).threads; }

  /// This device for one of `ranks` ranks in this process: an automatic thread count is divided
  /// among them, and an explicit one is kept.
  [[nodiscard]] cpu shared_by(int ranks) const {
    static_cast<void>(detail::shared_cpus_at_start<cpu>);
    detail::check_threads(threads);
    if (ranks < 1) {
      detail::fail("a device cannot be shared by ", ranks, " ranks; give at least 1");
    }
    return {threads > 0 ? threads : current_thread_limits().threads_per_rank(ranks), force_isa};
  }
};

}  // namespace shardstep
