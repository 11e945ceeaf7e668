#pragma once

// Typed access to a parsed config. It records what was asked for, so that the rest can be reported.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <shardstep/core/error.hpp>
#include <shardstep/deepspeed/detail/node.hpp>
#include <shardstep/deepspeed/detail/spelling.hpp>

namespace shardstep::detail::configs {

/// A parsed config, and the record of what has been read from it.
struct document {
  std::string file;
  node root;
  /// Every path that a reader has asked for, whether or not the file has it.
  std::set<std::string> known{};
  /// The nodes that a reader has looked up. Keys within them may still be unused.
  std::set<const node*> visited{};
  /// The nodes that need no further note, and neither do the keys within them.
  std::set<const node*> settled{};
  /// The notes for the user, ordered by their line in the file.
  std::multimap<std::size_t, std::string> notes{};
};

/// A key of a config, which the file may lack. A key that is `null` counts as missing. The typed
/// accessors (`flag`, `number`, `whole`, `text`) return `otherwise` if the key is missing or
/// "auto", and throw `usage_error` if its value has the wrong type.
class entry {
 public:
  explicit entry(document& whole) : whole_(&whole), node_(&whole.root), line_(whole.root.line) {}

  /// Looks up a member, and records that it was asked for.
  [[nodiscard]] entry operator[](std::string_view key) const {
    if (is_set()) {
      require(is_object(), "an object, in braces");
    }
    entry member{*whole_, nullptr, path_to(path_, key), line_};
    whole_->known.insert(member.path_);
    for (const node& child : children()) {
      if (child.key == key) {
        whole_->visited.insert(&child);
        member = inner(child);
      }
    }
    return member;
  }

  /// Looks up a key that has several spellings. The first that is present wins.
  [[nodiscard]] entry either(std::initializer_list<std::string_view> keys) const {
    entry chosen = (*this)[*keys.begin()];
    for (const std::string_view key : std::span{keys}.subspan(1)) {
      if (chosen.is_present()) {
        (*this)[key].no_effect(concat(chosen.path_, " is given too"));
      } else if (entry other = (*this)[key]; other.is_present()) {
        chosen = std::move(other);
      }
    }
    return chosen;
  }

  /// The entry for one of the `children`. Unlike `operator[]`, it records nothing.
  [[nodiscard]] entry inner(const node& child) const {
    const bool null = child.kind == node::form::bare && is_null(child.text);
    return {*whole_, null ? nullptr : &child, is_list() ? path_ : path_to(path_, child.key),
            child.line};
  }
  /// This entry if it is an object, and otherwise a missing one. Use it to look into a section that
  /// may be written as a plain value, as in `"fp16": true`.
  [[nodiscard]] entry members() const {
    return {*whole_, is_object() ? node_ : nullptr, path_, line_};
  }
  [[nodiscard]] std::span<const node> children() const {
    return is_present() ? std::span{node_->children} : std::span<const node>{};
  }

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] bool is_present() const { return node_ != nullptr; }
  [[nodiscard]] bool is(std::string_view word) const {
    return is_present() && is_word(node_->text, word);
  }
  [[nodiscard]] bool is_auto() const { return is("auto"); }
  [[nodiscard]] bool is_set() const { return is_present() && !is_auto(); }
  [[nodiscard]] bool is_negative() const {
    return is_present() && number_in(node_->text).value_or(0.0) < 0.0;
  }
  [[nodiscard]] bool is_object() const { return is_present() && node_->kind == node::form::object; }
  [[nodiscard]] bool is_list() const { return is_present() && node_->kind == node::form::list; }

  [[nodiscard]] bool flag(bool otherwise) const {
    if (!is_set()) {
      return otherwise;
    }
    require(is_boolean(node_->text) || is("0") || is("1"), "true or false");
    return is("true") || is("1");
  }

  /// Refuses a negative number, since no key takes one.
  [[nodiscard]] double number(double otherwise) const {
    if (!is_set()) {
      return otherwise;
    }
    const double value = number_in(node_->text).value_or(-1.0);
    require(value >= 0.0, "a number, 0 or more");
    return value;
  }
  [[nodiscard]] double number(double if_missing, double if_auto) const {
    return number(is_auto() ? if_auto : if_missing);
  }

  /// A whole number in a range, which may be written as 2e8. `most` must be exact as a double.
  [[nodiscard]] std::int64_t whole(std::int64_t otherwise, std::int64_t least,
                                   std::int64_t most) const {
    if (!is_set()) {
      return otherwise;
    }
    const double value = number_in(node_->text).value_or(-1.0);
    require(value == std::floor(value) && value >= static_cast<double>(least) &&
                value <= static_cast<double>(most),
            concat("a whole number from ", least, " to ", most));
    return static_cast<std::int64_t>(value);
  }

  [[nodiscard]] std::string text(std::string_view otherwise) const {
    if (!is_set()) {
      return std::string{otherwise};
    }
    require(node_->is_scalar(), "a string");
    return node_->text;
  }

  /// The position of this value among `names`, in any letter case. The key must be set.
  [[nodiscard]] std::size_t choice(std::span<const std::string_view> names) const {
    const std::string typed = lower_case(text(""));
    std::string hint;
    for (std::size_t i = 0; i < names.size(); ++i) {
      const std::string name = lower_case(names[i]);
      if (typed == name) {
        return i;
      }
      if (hint.empty() && typed.size() <= name.size() + 1 && edit_distance(typed, name) == 1) {
        hint = concat(" (did you mean ", names[i], "?)");
      }
    }
    refuse(concat(shown(), " is not supported", hint, "; use ", either_of(names)));
  }

  /// Throws `usage_error`, with the file, line and key before `fault`.
  [[noreturn]] void refuse(std::string_view fault) const {
    fail(place(whole_->file, line_, path_), fault);
  }

  void require(bool holds, std::string_view wanted) const {
    if (!holds) {
      refuse(concat("expected ", wanted, ", not ", shown()));
    }
  }

  /// Runs one of the library's own checks, and adds the file, line and key to its `usage_error`.
  template <class Check>
  void with_key_context(Check check) const {
    try {
      check();
    } catch (const usage_error& refusal) {
      refuse(reason_of(refusal));
    }
  }

  /// Runs `read`, and turns its `usage_error` into a note that says what is done `instead`.
  template <class Read>
  void tolerate(Read read, std::string_view instead) const {
    try {
      read();
    } catch (const usage_error& refusal) {
      whole_->notes.emplace(line_, concat(reason_of(refusal), " (", instead, ")"));
    }
  }

  void note(std::string_view text) const {
    whole_->notes.emplace(line_, concat(place(whole_->file, line_, path_), text));
  }

  /// Keeps this key, and all keys within it, out of the report of unused keys.
  void settle() const { whole_->settled.insert(node_); }

  /// Notes that the key has no effect, unless it is missing or settled already.
  void no_effect(std::string_view why) const {
    if (is_present() && !whole_->settled.contains(node_)) {
      note(concat("no effect: ", why));
      settle();
    }
  }

  /// A key that says "auto" has asked for the trainer's value, and so needs no note.
  void give_way_to_trainer() const { is_auto() ? settle() : no_effect("the trainer overrides it"); }

 private:
  entry(document& whole, const node* value, std::string path, std::size_t line)
      : whole_(&whole), node_(value), path_(std::move(path)), line_(line) {}

  /// The message without its leading "shardstep: ".
  static std::string_view reason_of(const usage_error& refusal) {
    const std::string_view text = refusal.what();
    return text.substr(text.find(' ') + 1);
  }

  [[nodiscard]] std::string shown() const {
    if (!is_present()) {
      return "nothing";
    }
    if (node_->is_scalar()) {
      return in_quotes(node_->text);
    }
    return is_list() ? concat("a list of ", children().size()) : "an object";
  }

  document* whole_;
  const node* node_;
  std::string path_;
  /// For a missing key, this is the line of the nearest object around it.
  std::size_t line_;
};

}  // namespace shardstep::detail::configs
