#pragma once

// The names and shapes in files of weights.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/io/detail/weight_files.hpp>
#include <shardstep/io/weights.hpp>

namespace shardstep {
namespace detail {

/// The order of names in which a shorter number comes before a longer one.
inline bool is_naturally_before(std::string_view a, std::string_view b) {
  const auto digits_of = [](std::string_view text) {
    return std::min(text.find_first_not_of("0123456789"), text.size());
  };
  const auto [in_a, in_b] = std::ranges::mismatch(a, b);
  const std::string_view rest_of_a{in_a, a.end()};
  const std::string_view rest_of_b{in_b, b.end()};
  return std::pair{digits_of(rest_of_a), rest_of_a} < std::pair{digits_of(rest_of_b), rest_of_b};
}

}  // namespace detail

SHARDSTEP_DETAIL_BODY std::vector<listed_tensor> list_tensors(const std::filesystem::path& path) {
  using namespace detail;
  const std::string normal = normal_path(path);
  require_a_path(normal, "list tensors");
  const std::string listing = weights_found_in(normal);
  const std::string file = chosen_file(normal, listing);
  std::vector<listed_tensor> all;
  if (listing.starts_with(manifest_name)) {
    for (const auto& [name, tensor] : parse_manifest(read_manifest_text(normal), file).tensors) {
      all.push_back({name, tensor.shape, ""});
    }
  } else {
    read_plan files;
    const std::string index = file.ends_with(".json") ? read_json_text(file) : "";
    for (const auto& [name, entry] : locate_tensors(file, index, files)) {
      all.push_back({name, entry.shape, entry.dtype});
    }
  }
  std::ranges::sort(all, is_naturally_before, &listed_tensor::name);
  return all;
}

}  // namespace shardstep
