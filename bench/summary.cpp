#include "summary.hpp"

#include <iomanip>
#include <sstream>
#include <string>
#include <variant>
#include <vector>

#include <shardstep/core/text.hpp>
#include <shardstep/cpu/device.hpp>

namespace bench {
namespace {

/// Whether a scenario against the floor is a headline: an fp32 update or a whole mixed-precision
/// step, at the headline size on all threads, with the best ISA or as fp32 AdamW on AVX2.
bool is_headline(const scenario& what) {
  const ss::cpu<> device;
  const bool fp32 = what.precision == ss::precision_id::fp32;
  if (what.size != headline_size || what.threads != device.thread_count() ||
      what.whole_step == fp32) {
    return false;
  }
  return what.isa == device.active_isa() ||
         (what.isa == ss::isa_id::avx2 && fp32 && std::holds_alternative<ss::adamw>(what.rule));
}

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
  if (against_floor && !is_headline(what)) {
    return "";
  }
  if (!times) {
    return row({what.name(), "", "", "skipped"});
  }
  const double slowdown = times->slowdown;
  return row({what.name(), fixed(times->subject, 3), fixed(times->reference, 3),
              against_floor ? fixed(100 / slowdown, 1) + "%" : fixed(slowdown, 2) + "x"});
}

}  // namespace

std::string summary_table(const std::vector<outcome>& outcomes) {
  std::string rows;
  for (const outcome& result : outcomes) {
    rows += row_for(result);
  }
  if (rows.empty()) {
    return "";
  }
  return ss::detail::concat("\n", row({"Scenario", "ns/param", "reference", "ratio"}),
                            row({"---", "---", "---", "---"}), rows);
}

}  // namespace bench
