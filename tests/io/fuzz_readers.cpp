// libFuzzer's target: every input goes to every reader. Each must either refuse it as damaged, or
// return what its callers then rely on without looking.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <string_view>

#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/io/detail/safetensors.hpp>

namespace {

namespace ss = shardstep;

void require(bool holds) {
  if (!holds) {
    std::abort();
  }
}

/// The prefix is not trusted here, so that mutations of the header get past it.
void read_safetensors(std::string_view file) {
  const std::size_t end = file.rfind("}}");
  if (end == std::string_view::npos || end < 8) {
    return;
  }
  const ss::index_range data{std::min(file.size(), file.find_first_not_of(' ', end + 2)),
                             file.size()};
  for (const auto& [name, entry] :
       ss::detail::parse_safetensors_header(std::string{file.substr(8, end - 6)}, data, "f")) {
    require(data.begin <= entry.bytes.begin && entry.bytes.begin <= entry.bytes.end &&
            entry.bytes.end <= data.end);
    require(entry.type == nullptr || entry.shape.size() == entry.bytes.size() / entry.type->bytes);
  }
}

void read_index(std::string_view text) {
  for (const auto& [name, file] : ss::detail::parse_safetensors_index(std::string{text}, "f")) {
    require((std::filesystem::path("/model") / file)
                .lexically_normal()
                .string()
                .starts_with("/model/"));
  }
}

void read_manifest(std::string_view text) {
  const ss::detail::manifest saved = ss::detail::parse_manifest(text, "f");
  for (const auto& [name, tensor] : saved.tensors) {
    for (std::size_t next = 0; next < tensor.shape.size();) {
      const std::size_t part = tensor.part_of(next);
      require(saved.files.contains(ss::detail::part_file_name(saved.arrays().back(), part)));
      require(tensor.elements_in(part).begin == next && !tensor.elements_in(part).empty());
      next = tensor.elements_in(part).end;
    }
  }
  const std::string again = ss::detail::format_manifest(saved);
  try {
    ss::detail::check_seal(again, "f");
    require(ss::detail::format_manifest(ss::detail::parse_manifest(again, "f")) == again);
  } catch (const ss::error&) {
    require(false);
  }
}

void read_seal(std::string_view text) { ss::detail::check_seal(text, "f"); }

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  for (const auto read : {read_safetensors, read_index, read_manifest, read_seal}) {
    try {
      read({reinterpret_cast<const char*>(data), size});
    } catch (const ss::io_error& refusal) {
      require(std::strlen(refusal.what()) < 1000);
    }
  }
  return 0;
}
