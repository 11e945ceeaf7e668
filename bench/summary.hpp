#pragma once

#include <optional>
#include <string>
#include <vector>

#include "scenario.hpp"

namespace bench {

/// Medians over the rounds: of ns per parameter, and of the subject's time over the reference's.
struct measured {
  double subject;
  double reference;
  double slowdown;
};

struct outcome {
  scenario what;
  /// Empty if the scenario was skipped.
  std::optional<measured> times;
};

/// A Markdown table of each outcome that has a target, against that target; or nothing.
std::string target_table(const std::vector<outcome>& outcomes);

}  // namespace bench
