#include "flags.hpp"

#include <algorithm>
#include <cstddef>
#include <sstream>

#include <CLI/CLI.hpp>

#include <shardstep/storage/precision_id.hpp>
#include <shardstep/system/sizes.hpp>

namespace cli {
namespace {

/// Stores the `text` that CLI11 found for a flag. CLI11 takes the next argument as a value even if
/// it is another flag, and accepts `--json=true`; a look at the `arguments` refuses both.
void assign(const flag& known, const std::string& text,
            std::span<const std::string_view> arguments) {
  const auto was_typed = [&](const std::string& start) {
    return std::ranges::any_of(arguments, [&](auto word) { return word.starts_with(start); });
  };
  const std::string needs = known.name + " needs " + known.value.expected;
  if (known.value.placeholder.empty() && was_typed(known.name + "=")) {
    throw flag_error(known.name + " takes no value");
  }
  if (text.starts_with("--") && !was_typed(known.name + "=" + text)) {
    throw flag_error(needs + ", but has no value");
  }
  try {
    if (!known.value.assign(text)) {
      throw flag_error(needs + ", not '" + text + "'");
    }
  } catch (const shardstep::usage_error& refusal) {
    const std::string_view why = refusal.what();
    throw flag_error(known.name + std::string(why.substr(why.find(':'))));
  }
}

CLI::Option* add_to(CLI::App& app, const flag& known) {
  const auto& [name, value, help] = known;
  const std::string text = value.initial.empty() ? help : help + " [" + value.initial + "]";
  return value.placeholder.empty()
             ? app.add_flag(name, text)
             : app.add_option(name, CLI::callback_t{}, text)->type_name(value.placeholder);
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
  CLI::App app;
  app.set_help_flag();  // The programs look for --help first, so that it wins over any bad flag.
  app.allow_extras();
  for (const flag& known : flags) {
    add_to(app, known)->take_all()->each([&](const std::string& text) {
      assign(known, text, arguments);
      given.insert(known.name);
    });
  }

  std::vector<std::string> words;
  for (const std::string_view word : arguments) {
    words.emplace_back(word);
    if (word.starts_with("--") && word.find('=') == word.size() - 1) {
      words.emplace_back();  // Otherwise `--log=` would take the argument after it.
    }
  }
  words.emplace_back("--");     // It stands in for a missing last value, or is left over.
  std::ranges::reverse(words);  // CLI11 takes them from the back.
  try {
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    throw flag_error(error.what());
  }
  if (const std::vector<std::string> unknown = app.remaining(); unknown.size() > 1) {
    const std::string name = unknown[0].substr(0, unknown[0].find('='));
    throw flag_error((name.starts_with('-') ? "unknown flag '" : "unexpected argument '") + name +
                     "'; --help lists the flags");
  }
  return given;
}

std::string describe_flags(const std::string& program, const std::string& purpose,
                           std::span<const flag> flags) {
  CLI::App app(purpose, program);
  app.set_help_flag("--help", "show this text");
  for (const flag& known : flags) {
    add_to(app, known);
  }
  return app.help();
}

}  // namespace cli
