#pragma once

// Which tensors of a file are which of a layout, and how the two differ.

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

/// Finds a layout's tensors among those of a file, by name. `Stored` has a `shape`.
template <class Stored>
struct tensor_match {
  tensor_match(const layout& model, const by_name<Stored>& stored,
               const std::function<std::string(const std::string&)>& rename) {
    std::set<const void*> taken;
    for (const tensor_id tensor : model.tensors()) {
      const tensor_spec& spec = model.tensor(tensor);
      const auto its = stored.find(rename ? rename(spec.name) : spec.name);
      found.push_back(its == stored.end() ? nullptr : &*its);
      taken.insert(found.back());
      if (its == stored.end()) {
        missing.push_back(spec.name);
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

  /// Counts the tensors that only one side has among the differences.
  void insist_on_all() {
    for (std::size_t i = 0; i < missing.size() || i < unused.size(); ++i) {
      if (i < missing.size()) {
        differences.push_back(concat("tensor ", in_quotes(missing[i]), " is only here"));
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
  std::vector<std::string> unused;
  std::vector<std::string> differences;
};

}  // namespace shardstep::detail
