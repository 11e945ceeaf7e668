#pragma once

// A parser of Hjson, the format in which DeepSpeed reads its configs: JSON with comments, optional
// commas, and keys and strings without quotes. It differs from Hjson in one way, on purpose. Hjson
// takes an unquoted string to the end of its line, so the comma of `True,` and the comment of
// `AdamW, // ours` become part of the value. Here they do not.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include <shardstep/core/error.hpp>
#include <shardstep/deepspeed/detail/node.hpp>
#include <shardstep/deepspeed/detail/text.hpp>

namespace shardstep::detail::configs {

inline constexpr std::size_t deepest_nesting = 32;
inline constexpr std::size_t most_values = 10'000;

// NOLINTBEGIN(misc-no-recursion): bounded by deepest_nesting
class hjson_parser {
 public:
  hjson_parser(std::string_view text, std::string_view file) : rest_(text), file_(file) {}

  /// Parses the whole text. The outermost braces are optional.
  node parse() {
    node root{.kind = node::form::object};
    skip_blanks();
    root.line = line_;
    if (rest_.empty()) {
      refuse("the file is empty; write {} for a config that sets nothing");
    }
    read_members(root, accept("{"), 1);
    skip_blanks();
    if (!rest_.empty()) {
      refuse(concat("the config has ended before ", upcoming(), "; look for a '}' too many"));
    }
    return root;
  }

 private:
  static constexpr std::size_t npos = std::string_view::npos;

  [[noreturn]] void refuse(std::string_view fault) const { refuse_at(line_, fault); }
  [[noreturn]] void refuse_at(std::size_t line, std::string_view fault) const {
    fail(place(file_, line, path_), fault);
  }

  [[nodiscard]] std::string upcoming() const {
    return rest_.empty() ? "the end of the file"
                         : concat("'", excerpt(rest_.substr(0, rest_.find('\n')), 40), "'");
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<std::size_t>(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool accept(std::string_view start) {
    return rest_.starts_with(start) && !take(start.size()).empty();
  }

  /// Consumes the text up to and including `close`, and returns the part before it.
  std::string_view take_until(std::string_view close) {
    const std::size_t end = rest_.find(close);
    if (end == npos) {
      refuse(concat("what starts here is never closed; add its ", close));
    }
    return take(end + close.size()).substr(0, end);
  }

  static bool starts_comment(std::string_view text) {
    return text.starts_with('#') || text.starts_with("//") || text.starts_with("/*");
  }

  /// Skips comments and white space. That includes no-break spaces, with which a config that was
  /// copied from a web page may be indented.
  void skip_blanks() {
    while (true) {
      if (accept("/*")) {
        take_until("*/");
      } else if (starts_comment(rest_)) {
        take(rest_.find('\n'));
      } else if (!accept(" ") && !accept("\t") && !accept("\n") && !accept("\xc2\xa0")) {
        return;
      }
    }
  }

  /// Returns whether another member or item of `parent` follows. If none does, consumes `close`.
  bool continues(const node& parent, std::string_view close) {
    skip_blanks();
    if (rest_.empty() && !close.empty()) {
      refuse_at(parent.line, concat("what starts here is never closed; add its ", close));
    }
    return !rest_.empty() && !accept(close);
  }

  void read_members(node& object, bool braced, std::size_t depth) {
    const std::string parent = path_;
    std::map<std::string, std::size_t> lines;
    while (continues(object, braced ? "}" : "")) {
      const std::size_t line = line_;
      std::string key = read_key();
      path_ = path_to(parent, key);
      if (const auto [first, is_new] = lines.emplace(key, line); !is_new) {
        refuse(concat("this key is also on line ", first->second, "; keep one of the two"));
      }
      skip_blanks();
      if (!accept(":")) {
        refuse_at(line, concat("expected ':' after the key, not ", upcoming()));
      }
      object.children.push_back({.key = std::move(key), .line = line});
      read_value(object.children.back(), false, depth);
      path_ = parent;
    }
  }

  std::string read_key() {
    if (rest_.starts_with('"') || rest_.starts_with('\'')) {
      return read_quoted();
    }
    const std::string_view key = rest_.substr(0, rest_.find_first_of(": \t\n{}[],"));
    if (key.empty() || key.starts_with("\xe2\x80")) {
      refuse(concat("expected a key, not ", upcoming(), "; check the brackets, commas and quotes"));
    }
    return std::string{take(key.size())};
  }

  /// Reads a value, and the comma after it if there is one.
  void read_value(node& value, bool in_list, std::size_t depth) {
    if (++values_ > most_values || depth > deepest_nesting) {
      refuse(concat("a config may have at most ", most_values, " values, nested ", deepest_nesting,
                    " deep; check the path"));
    }
    skip_blanks();
    if (accept("[")) {
      value.kind = node::form::list;
      while (continues(value, "]")) {
        value.children.push_back({.line = line_});
        read_value(value.children.back(), true, depth + 1);
      }
    } else if (!rest_.starts_with("{{") && accept("{")) {  // "{{" starts a placeholder.
      value.kind = node::form::object;
      read_members(value, true, depth + 1);
    } else if (rest_.starts_with('"') || rest_.starts_with('\'')) {
      value.kind = node::form::quoted;
      // No key takes a value of several lines, so we need not strip indentation as Hjson does.
      value.text = accept("'''") ? std::string{trimmed(take_until("'''"))} : read_quoted();
    } else {
      value.text = trimmed(take(bare_length(in_list)));
      if (value.text.empty()) {
        refuse_at(value.line, concat("expected a value, not ", upcoming()));
      }
    }
    skip_blanks();
    accept(",");
  }

  /// Whether the comma before `text` ends an unquoted string. It does if a key, a comment, a
  /// closing brace or the end of the line follows; otherwise it is part of the string.
  static bool starts_anew(std::string_view text) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
    const std::size_t stop = text.find_first_of(": \t\n,\"'}");
    return text.empty() || starts_comment(text) || (stop == 0 && !text.starts_with(',')) ||
           (stop != npos && text[stop] == ':');
  }

  /// The length of the unquoted value that comes next.
  [[nodiscard]] std::size_t bare_length(bool in_list) const {
    const std::string_view word = rest_.substr(0, rest_.find_first_of(" \t\n,}]#/"));
    const bool literal = is_null(word) || is_boolean(word) || number_in(word);
    const std::size_t next = rest_.find_first_not_of(" \t", word.size());
    if (literal && next != npos && rest_[next] == '"') {  // Hjson would swallow the next key.
      return word.size();
    }
    std::size_t brackets = 0;  // Those that are open within the value, as in ${STAGE}.
    for (std::size_t i = 0; i < rest_.size(); ++i) {
      const char letter = rest_[i];
      const bool may_end = (literal && i == word.size()) || (i > 0 && rest_[i - 1] == ' ') ||
                           (i > 0 && rest_[i - 1] == '\t');
      const bool closes = letter == '}' || letter == ']';
      const bool separates = letter == ',' && brackets == 0 &&
                             (i == 0 || in_list || may_end || starts_anew(rest_.substr(i + 1)));
      if (letter == '\n' || separates || (closes && brackets == 0) ||
          (may_end && starts_comment(rest_.substr(i)))) {
        return i;
      }
      brackets += letter == '{' || letter == '[' ? 1 : 0;
      brackets -= closes ? 1 : 0;
    }
    return rest_.size();
  }

  std::string read_quoted() {
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty() || rest_.starts_with('\n')) {
        refuse(concat("a string is never closed; add its ", quote));
      }
      text += rest_.starts_with('\\') ? read_escape() : std::string{take(1)};
    }
    return text;
  }

  std::string read_escape() {
    std::string utf16;  // A run of \u escapes is converted at once, since two may be one character.
    while (rest_.starts_with("\\u") && rest_.size() >= 6) {
      unsigned unit = 0;
      const char* const digits = rest_.data() + 2;
      if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4 || unit == 0) {
        break;
      }
      utf16 += {static_cast<char>(unit / 256), static_cast<char>(unit % 256)};
      take(6);
    }
    if (!utf16.empty()) {
      return from_utf16(utf16, /*big_endian=*/true);
    }
    constexpr std::string_view letters = "\"'\\/bfnrt";
    constexpr std::string_view meanings = "\"'\\/\b\f\n\r\t";
    const std::size_t which = rest_.size() < 2 ? npos : letters.find(rest_[1]);
    if (which == npos) {
      refuse(concat("a bad escape starts ", upcoming(), "; write a backslash as \\\\"));
    }
    take(2);
    return std::string{meanings.substr(which, 1)};
  }

  std::string_view rest_;
  std::string_view file_;
  std::size_t line_ = 1;
  std::size_t values_ = 0;
  /// The path of the value that is being read, for errors.
  std::string path_;
};
// NOLINTEND(misc-no-recursion)

inline node parse_hjson(std::string_view bytes, const std::string& file) {
  return hjson_parser(decode(bytes, file), file).parse();
}

}  // namespace shardstep::detail::configs
