#include "targets.hpp"

#include <iomanip>
#include <optional>
#include <sstream>
#include <string>
#include <variant>
#include <vector>

#include <shardstep/core/text.hpp>
#include <shardstep/cpu/device.hpp>

namespace bench {
namespace {

/// The least percentage of the floor's speed that a scenario should reach.
std::optional<int> floor_target(const scenario& what) {
  const ss::cpu<> device;
  const bool fp32 = what.precision == ss::precision_id::fp32;
  if (what.size != target_size || what.threads != device.thread_count() ||
      what.whole_step == fp32) {
    return std::nullopt;
  }
  if (what.isa == device.active_isa()) {
    return fp32 ? 95 : 90;
  }
  if (what.isa == ss::isa_id::avx2 && fp32 && std::holds_alternative<ss::adamw>(what.rule)) {
    return 90;
  }
  return std::nullopt;
}

/// The most time that any other scenario should take, as a multiple of its reference's.
constexpr double slowdown_target = 1.15;

std::string fixed(double value, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

std::string row(const std::vector<std::string>& cells) {
  std::ostringstream text;
  text << std::left << "| " << std::setw(55) << cells[0];
  for (std::size_t i = 1; i < cells.size(); ++i) {
    text << " | " << std::setw(9) << cells[i];
  }
  return text.str() + " |\n";
}

std::string row_for(const outcome& result) {
  const auto& [what, times] = result;
  const bool against_floor = what.against == comparison::floor;
  const int percent = against_floor ? floor_target(what).value_or(0) : 0;
  if (against_floor && percent == 0) {
    return "";
  }
  const std::string target = against_floor ? ss::detail::concat(">= ", percent, "%")
                                           : ss::detail::concat("<= ", slowdown_target, "x");
  if (!times) {
    return row({what.name(), "", "", "", target, "skipped"});
  }
  const double slowdown = times->slowdown;
  const bool met = against_floor ? 100 / slowdown >= percent : slowdown <= slowdown_target;
  return row({what.name(), fixed(times->subject, 3), fixed(times->reference, 3),
              against_floor ? fixed(100 / slowdown, 1) + "%" : fixed(slowdown, 2) + "x", target,
              met ? "met" : "MISSED"});
}

}  // namespace

std::string target_table(const std::vector<outcome>& outcomes) {
  std::string rows;
  for (const outcome& result : outcomes) {
    rows += row_for(result);
  }
  if (rows.empty()) {
    return "";
  }
  return ss::detail::concat("\n",
                            row({"Target", "ns/param", "reference", "ratio", "wanted", "verdict"}),
                            row({"---", "---", "---", "---", "---", "---"}), rows);
}

}  // namespace bench
