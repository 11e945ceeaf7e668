#include "flags.hpp"

#include <algorithm>
#include <cstddef>
#include <sstream>

#include <shardstep/core/spelling.hpp>
#include <shardstep/storage/precision_id.hpp>
#include <shardstep/system/sizes.hpp>

namespace cli {
namespace {

const flag& find_flag(std::span<const flag> flags, std::string_view name) {
  const auto distance = [name](const flag& known) {
    return shardstep::detail::edit_distance(name, known.name);
  };
  const flag& nearest = *std::ranges::min_element(flags, {}, distance);
  if (nearest.name == name) {
    return nearest;
  }
  const bool is_close = shardstep::detail::looks_like(name, nearest.name);
  throw flag_error((name.starts_with('-') ? "unknown flag '" : "unexpected argument '") +
                   std::string(name) + "'; " +
                   (is_close ? "did you mean " + nearest.name + "?" : "--help lists the flags"));
}

bool accepts(const flag& known, std::string_view text) {
  try {
    return known.value.assign(text);
  } catch (const shardstep::usage_error& refusal) {
    const std::string_view why = refusal.what();
    throw flag_error(known.name + std::string(why.substr(why.find(':'))));
  }
}

std::string to_text(double value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

template <class Target>
flag_value bind_real(Target& target, std::string_view placeholder, std::string_view initial,
                     double least, double most) {
  return {.placeholder = std::string(placeholder),
          .initial = std::string(initial),
          .expected = "a number from " + to_text(least) + " to " + to_text(most),
          .assign = [&target, least, most](std::string_view text) {
            std::istringstream stream{std::string(text)};
            double value = 0;
            stream >> value;
            target = value;
            return !stream.fail() && stream.eof() && value >= least && value <= most;
          }};
}

}  // namespace

flag_value real_number(double& target, std::string_view placeholder, double least, double most) {
  return bind_real(target, placeholder, to_text(target), least, most);
}

flag_value real_number(std::optional<double>& target, std::string_view placeholder, double least,
                       double most) {
  return bind_real(target, placeholder, target ? to_text(*target) : "", least, most);
}

flag_value file_name(std::string& target) {
  return {.placeholder = "FILE",
          .initial = target,
          .expected = "a file name",
          .assign = [&target](std::string_view text) {
            target = text;
            return !text.empty();
          }};
}

flag_value folder_name(std::string& target) {
  flag_value value = file_name(target);
  value.placeholder = "DIR";
  value.expected = "a folder";
  return value;
}

flag_value size(std::optional<std::size_t>& target) {
  return {"SIZE", "", "a size such as 64GiB", [&target](std::string_view text) {
            target = shardstep::parse_bytes(text);
            return true;
          }};
}

flag_value count(std::optional<std::size_t>& target) {
  return {"N", "", "a count from 1, such as 7B", [&target](std::string_view text) {
            target = shardstep::parse_count(text);
            return target > 0;
          }};
}

flag_value present(bool& target) {
  return {"", "", "", [&target](std::string_view /*text*/) {
            target = true;
            return true;
          }};
}

flag_value one_of(std::string& target, const std::vector<std::string_view>& choices) {
  std::string listed;
  for (const std::string_view choice : choices) {
    listed.append(listed.empty() ? "" : "|").append(choice);
  }
  return {.placeholder = listed,
          .initial = target,
          .expected = "one of " + listed,
          .assign = [&target, choices](std::string_view text) {
            target = text;
            return std::ranges::find(choices, text) != choices.end();
          }};
}

flag_value precision(std::string& target) {
  return one_of(target, {shardstep::precision_names.begin(), shardstep::precision_names.end()});
}

flag_names parse_flags(std::span<const flag> flags, std::span<const std::string_view> arguments) {
  flag_names given;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::size_t equals = arguments[i].find('=');
    const flag& found = find_flag(flags, arguments[i].substr(0, equals));
    const std::string needs = found.name + " needs " + found.value.expected;

    std::string_view text;
    if (found.value.placeholder.empty()) {
      if (equals != std::string_view::npos) {
        throw flag_error(found.name + " takes no value");
      }
    } else if (equals != std::string_view::npos) {
      text = arguments[i].substr(equals + 1);
    } else if (i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
      text = arguments[++i];
    } else {
      throw flag_error(needs + ", but has no value");
    }
    if (!accepts(found, text)) {
      throw flag_error(needs + ", not '" + std::string(text) + "'");
    }
    given.insert(found.name);
  }
  return given;
}

std::string describe_flags(std::span<const flag> flags) {
  constexpr std::size_t help_column = 22;
  std::string text;
  for (const auto& [name, value, help] : flags) {
    const std::size_t start = text.size();
    text.append("  ").append(name).append(" ").append(value.placeholder);
    if (const std::size_t used = text.size() - start; used + 2 <= help_column) {
      text.append(help_column - used, ' ');
    } else {
      text.append("\n").append(help_column, ' ');
    }
    text.append(help).append(value.initial.empty() ? "\n" : " [" + value.initial + "]\n");
  }
  return text;
}

}  // namespace cli
