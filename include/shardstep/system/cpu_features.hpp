#pragma once

// The instruction sets as run-time values, and which of them this CPU supports.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <shardstep/core/error.hpp>

namespace shardstep {

/// An instruction set, chosen at run time.
enum class isa_id : std::uint8_t { automatic, scalar, avx2, avx512, neon };

namespace detail {

inline constexpr std::array<std::string_view, 5> isa_names{"auto", "scalar", "avx2", "avx512",
                                                           "neon"};

inline isa_id parse_isa(std::string_view name, std::string_view source) {
  if (const auto found = position_in_any_case(isa_names, name)) {
    return static_cast<isa_id>(*found);
  }
  fail("unknown ISA '", name, "'", source, "; use ", either_of(isa_names));
}

/// What SHARDSTEP_ISA asks for. It is read once, so that a process never changes ISA by itself.
inline isa_id isa_from_environment() {
  static const isa_id requested = [] {
    const char* name = std::getenv("SHARDSTEP_ISA");  // NOLINT(concurrency-mt-unsafe): only read
    return name == nullptr || *name == '\0' ? isa_id::automatic
                                            : parse_isa(name, " in SHARDSTEP_ISA");
  }();
  return requested;
}

#if defined(__x86_64__)
struct x86_features {
  bool avx2;
  bool avx512;

  /// The builtin also checks that the operating system saves the wide registers.
  static x86_features detect() {
    __builtin_cpu_init();
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
    const bool avx2 = f16c && __builtin_cpu_supports("avx2");
    return {avx2, avx2 && __builtin_cpu_supports("avx512f")};
  }
};
#endif

}  // namespace detail

/// "auto", "scalar", "avx2", "avx512" or "neon".
[[nodiscard]] constexpr std::string_view name_of(isa_id id) {
  return detail::isa_names.at(static_cast<std::size_t>(id));
}

/// The inverse of `name_of`, in any letter case. Throws `usage_error` on any other name.
[[nodiscard]] inline isa_id parse_isa(std::string_view name) { return detail::parse_isa(name, ""); }

namespace detail {

/// Whether this CPU and its operating system can execute `id`.
[[nodiscard]] inline bool cpu_supports(isa_id id) {
  if (id == isa_id::automatic || id == isa_id::scalar) {
    return true;
  }
#if defined(__x86_64__)
  static const auto features = x86_features::detect();
  return (id == isa_id::avx2 && features.avx2) || (id == isa_id::avx512 && features.avx512);
#elif defined(__aarch64__)
  return id == isa_id::neon;
#else
  return false;
#endif
}

}  // namespace detail
}  // namespace shardstep
