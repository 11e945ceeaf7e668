#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <shardstep/rules/any_rule.hpp>
#include <shardstep/storage/precision_id.hpp>
#include <shardstep/system/cpu_features.hpp>

namespace bench {

namespace ss = shardstep;

/// What is timed, and what it is timed against.
enum class comparison : std::uint8_t {
  floor,      ///< one tensor, against the fastest plain loop
  slices,     ///< a list of small slices of one tensor, against the tensor
  separate,   ///< a list of small tensors, each with its own allocations, against one tensor
  paged,      ///< the same, but the one tensor has no huge pages, as small ones cannot
  shuffled,   ///< as `separate`, listed in no order of address
  tenfold,    ///< one tensor, against its first tenth
  denormals,  ///< subnormal moments and no gradient, against ordinary values
};

/// The size at which the main figures are measured.
inline constexpr std::size_t headline_size = std::size_t{64} << 20U;
inline constexpr std::size_t small_tensor_size = 1000;

struct scenario {
  ss::any_rule rule;
  ss::precision_id precision = ss::precision_id::fp32;
  /// Whether the norm and the clip factor come before the update.
  bool whole_step = false;
  std::size_t size = headline_size;
  ss::isa_id isa = ss::isa_id::automatic;
  int threads = 1;
  comparison against = comparison::floor;

  /// Such as "floor/whole/adamw/bf16/avx512/64M/threads:2".
  [[nodiscard]] std::string name() const;
  /// The rule and the precision, such as "adamw/bf16".
  [[nodiscard]] std::string rule_and_precision() const;
  /// The bytes per parameter that a step must read and write.
  [[nodiscard]] std::size_t bytes_moved() const;
  /// An upper bound on the memory that the scenario allocates.
  [[nodiscard]] std::size_t bytes_allocated() const;
};

/// Every headline and a walk along each axis; or, if `full`, every combination as well.
std::vector<scenario> scenarios(bool full);

}  // namespace bench
