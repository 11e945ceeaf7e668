#pragma once

// Which tensors of a file are which of a layout, and how the two differ.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/io/detail/safetensors.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

/// Such as "'a', 'b' and 20 more".
template <class Names>
std::string list_of_names(const Names& names) {
  constexpr std::size_t most_named = 8;
  std::string list;
  for (std::size_t i = 0; i < names.size() && i < most_named; ++i) {
    list += concat(i == 0 ? "" : ", ", in_quotes(names[i]));
  }
  return list +
         (names.size() > most_named ? concat(" and ", names.size() - most_named, " more") : "");
}

/// Whether `now` is `then` with more rows, so that it starts with the same elements.
inline bool has_gained_rows(const tensor_shape& then, const tensor_shape& now) {
  const std::vector<std::size_t>& before = then.extents();
  const std::vector<std::size_t>& after = now.extents();
  return !before.empty() && before.size() == after.size() && before[0] < after[0] &&
         std::equal(before.begin() + 1, before.end(), after.begin() + 1);
}

/// Finds a layout's tensors among those of a file, by name. `Stored` has a `shape`.
template <class Stored>
struct tensor_match {
  tensor_match(const layout& model, const by_name<Stored>& stored,
               const std::function<std::string(const std::string&)>& rename,
               const std::function<bool(const tensor_spec&)>& may_gain_rows)
      : rename_(rename) {
    std::set<const void*> taken;
    for (const tensor_id tensor : model.tensors()) {
      const tensor_spec& spec = model.tensor(tensor);
      const auto its = stored.find(rename ? rename(spec.name) : spec.name);
      found.push_back(its == stored.end() ? nullptr : &*its);
      taken.insert(found.back());
      if (its == stored.end()) {
        missing.push_back(spec.name);
      } else if (may_gain_rows && has_gained_rows(its->second.shape, spec.shape) &&
                 may_gain_rows(spec)) {
        grown.push_back(spec.name);
      } else if (its->second.shape != spec.shape) {
        differences.push_back(concat("tensor ", in_quotes(spec.name), " is ",
                                     excerpt(its->second.shape.text()), " there and ",
                                     spec.shape.text(), " here"));
      }
    }
    for (const auto& entry : stored) {
      if (!taken.contains(&entry)) {
        unused.push_back(entry.first);
      }
    }
  }

  /// Counts some of the missing tensors among the differences, and all that only the file has.
  void insist_on(const std::vector<std::string>& needed) {
    for (std::size_t i = 0; i < needed.size() || i < unused.size(); ++i) {
      if (i < needed.size()) {
        differences.push_back(
            concat("tensor ", in_quotes(needed[i]), " is only here",
                   rename_ ? ", and was sought as " + in_quotes(rename_(needed[i])) : ""));
      }
      if (i < unused.size()) {
        differences.push_back(concat("tensor ", in_quotes(unused[i]), " is only there"));
      }
    }
  }

  void require_no_differences(const std::string& path, std::string_view advice) const {
    constexpr std::size_t most_listed = 12;
    std::string list;
    for (std::size_t i = 0; i < differences.size() && i < most_listed; ++i) {
      list += concat("\n  ", differences[i]);
    }
    if (differences.size() > most_listed) {
      list += concat("\n  and ", differences.size() - most_listed, " more");
    }
    if (!list.empty()) {
      fail("'", path, "' does not match this optimizer:", list, "\n", advice);
    }
  }

  /// For each tensor of the layout; null if the file lacks it.
  std::vector<const typename by_name<Stored>::value_type*> found;
  std::vector<std::string> missing;
  std::vector<std::string> grown;
  std::vector<std::string> unused;
  std::vector<std::string> differences;

 private:
  std::function<std::string(const std::string&)> rename_;
};

}  // namespace shardstep::detail
