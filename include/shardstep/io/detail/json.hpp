#pragma once

// JSON from files that may be damaged or hostile. nlohmann/json does the parsing; this bounds what
// it may build, and turns every fault into a `damaged_file_error`.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/detail/file/file_reader.hpp>
#include <shardstep/system/sizes.hpp>
#include <shardstep/zero/tensor_spec.hpp>

static_assert(NLOHMANN_JSON_VERSION_MAJOR * 100 + NLOHMANN_JSON_VERSION_MINOR >= 308,
              "shardstep needs nlohmann/json 3.8 or later; upgrade it");

namespace shardstep::detail {

using json = nlohmann::json;

inline constexpr std::size_t longest_json = std::size_t{32} << 20U;
inline constexpr std::size_t deepest_json = 16;
/// Of a long list, only the member that is being read counts.
inline constexpr std::size_t most_json_values = std::size_t{1} << 17U;
/// A sum of two such numbers does not overflow.
inline constexpr std::size_t largest_json_count = std::size_t{1} << 62U;

inline void check_json_length(const std::string& path, std::size_t bytes) {
  if (bytes > longest_json) {
    fail<damaged_file_error>("cannot use '", path, "': its JSON would be ", format_bytes(bytes),
                             ", and the limit is ", format_bytes(longest_json),
                             ". That limit is this library's own, so the file may be sound; if so, "
                             "divide its tensors among several files");
  }
}

inline std::string read_json_text(file_reader& file, std::size_t offset, std::size_t bytes) {
  check_json_length(file.path(), bytes);
  std::string text(bytes, '\0');
  file.read(offset, as_writable_bytes(std::span{text}));
  return text;
}

inline std::string read_json_text(const std::string& path) {
  file_reader file(path);
  return read_json_text(file, 0, file.size());
}

/// A value in a file. Each accessor refuses the file unless it has that type.
class json_view {
 public:
  json_view(const json& value, const std::string& path, std::string name)
      : value_(&value), path_(&path), name_(std::move(name)) {}

  [[nodiscard]] json_view operator[](const std::string& key) const {
    require_object();
    const auto found = value_->find(key);
    if (found == value_->end()) {
      refuse("has no '", key, "'");
    }
    return {*found, *path_, concat("'", key, "' of ", name_)};
  }

  [[nodiscard]] bool has(const std::string& key) const { return value_->contains(key); }
  void require_object() const { static_cast<void>(expect(value_->is_object(), "an object")); }

  [[nodiscard]] bool is_null() const { return value_->is_null(); }
  [[nodiscard]] bool flag() const {
    return expect(value_->is_boolean(), "true or false").get<bool>();
  }
  [[nodiscard]] double number() const {
    return expect(value_->is_number(), "a number").get<double>();
  }
  [[nodiscard]] std::string text() const {
    return expect(value_->is_string(), "a string").get<std::string>();
  }
  [[nodiscard]] std::size_t count() const {
    const bool fits =
        value_->is_number_unsigned() && value_->get<std::size_t>() <= largest_json_count;
    return expect(fits, "a whole number from 0 to 2^62").get<std::size_t>();
  }

  [[nodiscard]] std::vector<std::size_t> counts() const {
    std::vector<std::size_t> all;
    for_each_item([&](const json_view& item) { all.push_back(item.count()); });
    return all;
  }

  [[nodiscard]] tensor_shape shape() const {
    try {
      return {counts()};
    } catch (const usage_error&) {
      refuse("has more than 2^56 elements");
    }
  }

  template <class Visit>
  void for_each_item(Visit visit) const {
    for (const json& item : expect(value_->is_array(), "an array")) {
      visit(json_view{item, *path_, concat("an item of ", name_)});
    }
  }

  /// Calls `visit(key, value)`.
  template <class Visit>
  void for_each_member(Visit visit) const {
    require_object();
    for (auto member = value_->begin(); member != value_->end(); ++member) {
      visit(member.key(),
            json_view{*member, *path_, concat(in_quotes(member.key()), " of ", name_)});
    }
  }

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... fault) const {
    fail_damaged(*path_, name_, " ", fault...);
  }

 private:
  [[nodiscard]] const json& expect(bool holds, const char* kind) const {
    if (!holds) {
      refuse("is not ", kind);
    }
    return *value_;
  }

  const json* value_;
  const std::string* path_;
  std::string name_;
};

/// An object whose members are handed over one at a time and not kept, so that it may be long.
struct json_list {
  /// Its key in the top-level object; empty for that object itself.
  std::string key;
  std::function<void(std::string key, const json_view& value)> take;
};

/// Builds a document from the parser's events.
class json_builder final : public json::json_sax_t {
 public:
  json_builder(const std::string& path, std::span<const json_list> lists)
      : path_(&path), lists_(lists) {}

  [[nodiscard]] json take_document() { return std::move(document_); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(json::binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(json::object()); }
  bool start_array(std::size_t /*size*/) override { return open(json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool key(std::string& text) override {
    open_.back().next_key = std::move(text);
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const json::exception& fault) override {
    fail_damaged(*path_, "its JSON is not valid (", excerpt(fault.what(), 200), ")");
  }

 private:
  struct open_value {
    json value;
    const json_list* list;
    std::size_t held_before;
    std::string next_key{};
  };

  [[nodiscard]] const json_list* list_that_starts() const {
    const auto found = std::find_if(lists_.begin(), lists_.end(), [&](const json_list& list) {
      return list.key.empty() ? open_.empty() : open_.size() == 1 && open_[0].next_key == list.key;
    });
    return found == lists_.end() ? nullptr : &*found;
  }

  bool open(json empty) {
    if (open_.size() == deepest_json) {
      fail_damaged(*path_, "its JSON is nested more than ", deepest_json, " deep");
    }
    const json_list* list = empty.is_object() ? list_that_starts() : nullptr;
    open_.push_back({std::move(empty), list, held_});
    return true;
  }

  bool close() {
    json whole = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(whole));
  }

  bool add(json value) {
    if (++held_ > most_json_values) {
      fail_damaged(*path_, "a part of its JSON has more than ", most_json_values, " values");
    }
    if (open_.empty()) {
      document_ = std::move(value);
      return true;
    }
    open_value& parent = open_.back();
    if (parent.list != nullptr) {
      const json_view member{value, *path_, in_quotes(parent.next_key)};
      parent.list->take(std::move(parent.next_key), member);
      held_ = parent.held_before;
    } else if (parent.value.is_array()) {
      parent.value.push_back(std::move(value));
    } else if (!parent.value.emplace(parent.next_key, std::move(value)).second) {
      fail_damaged(*path_, in_quotes(parent.next_key), " appears twice");
    }
    return true;
  }

  const std::string* path_;
  std::span<const json_list> lists_;
  std::vector<open_value> open_;
  std::size_t held_ = 0;
  json document_;
};

/// No name or number needs this many bytes. In a model's header only metadata, which we skip, may.
inline constexpr std::size_t longest_model_token = std::size_t{1} << 20U;

/// For its error message the parser makes eight copies of the latest token and of the blanks after
/// it, and spells each line end with eight bytes. So this cuts each run of blanks to one, empties
/// any string that is longer than `longest_token`, and cuts a run of digits to that length.
inline void shorten_tokens(std::string& text, std::size_t longest_token) {
  std::size_t kept = 0;
  std::size_t run = 0;  // The length of the string or the digits that have just been read.
  bool in_string = false;
  bool escaped = false;
  char previous = 0;
  const auto is_blank = [](char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; };
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  for (const char letter : text) {
    bool is_kept = true;
    if (in_string && letter == '"' && !escaped) {
      kept -= run > longest_token ? longest_token : 0;
      in_string = false;
    } else if (in_string) {
      is_kept = ++run <= longest_token;
      escaped = !escaped && letter == '\\';
    } else {
      run = is_digit(letter) && is_digit(previous) ? run + 1 : 0;
      is_kept = run < longest_token && !(is_blank(letter) && is_blank(previous));
      in_string = letter == '"';
    }
    if (is_kept) {
      text[kept++] = letter;
    }
    previous = letter;
  }
  text.resize(kept);
}

/// The top-level object of `text`, in which the `lists` must be present and are left empty.
inline json parse_json(std::string text, const std::string& path,
                       const std::vector<json_list>& lists,
                       std::size_t longest_token = longest_model_token) {
  check_json_length(path, text.size());
  refuse_impostor(path, text);
  shorten_tokens(text, longest_token);
  json_builder builder(path, lists);
  json::sax_parse(text.data(), text.data() + text.size(), static_cast<json::json_sax_t*>(&builder));
  json document = builder.take_document();
  const json_view whole{document, path, "its JSON"};
  for (const json_list& list : lists) {
    (list.key.empty() ? whole : whole[list.key]).require_object();
  }
  return document;
}

/// Adds a list's member to a map, unless its key is there already.
template <class Map>
void add_once(Map& members, std::string key, typename Map::mapped_type value,
              const json_view& source) {
  if (!members.emplace(std::move(key), std::move(value)).second) {
    source.refuse("appears twice");
  }
}

}  // namespace shardstep::detail
