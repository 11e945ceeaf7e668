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

/// A Markdown table of the headline outcomes and of those whose reference is not the floor. It is
/// empty if there are none.
std::string summary_table(const std::vector<outcome>& outcomes);

}  // namespace bench
