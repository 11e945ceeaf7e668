#pragma once

// A safetensors file is the length of its header in 8 bytes; the header, a JSON object that gives
// each tensor's dtype, shape and data_offsets; and the tensors' bytes, with no gaps.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/detail/file/file_reader.hpp>
#include <shardstep/io/detail/json.hpp>
#include <shardstep/io/detail/stored_type.hpp>

namespace shardstep::detail {

template <class T>
using by_name = std::map<std::string, T, std::less<>>;

inline constexpr std::string_view safetensors_metadata_key = "__metadata__";
inline constexpr std::size_t safetensors_prefix = sizeof(std::uint64_t);

struct safetensors_entry {
  tensor_shape shape;
  /// Null unless it is one of the `stored_types`.
  const stored_type* type = nullptr;
  /// From the start of the file.
  index_range bytes;
  std::string dtype{};

  /// Whether it is so many rows of raw bytes.
  [[nodiscard]] bool has_rows(std::size_t rows, std::size_t row_bytes) const {
    return type == nullptr && shape == tensor_shape{rows, row_bytes} &&
           bytes.size() == shape.size();
  }
};

inline safetensors_entry parse_entry(const json_view& record, index_range data) {
  const std::vector<std::size_t> offsets = record["data_offsets"].counts();
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > data.size()) {
    record.refuse("has offsets outside the ", data.size(), " bytes of data");
  }
  safetensors_entry entry{record["shape"].shape(),
                          find_stored_type(&stored_type::dtype, record["dtype"].text()),
                          {data.begin + offsets[0], data.begin + offsets[1]},
                          record["dtype"].text()};
  if (entry.type != nullptr && entry.bytes.size() != entry.shape.size() * entry.type->bytes) {
    record.refuse("has ", entry.bytes.size(), " bytes for ", entry.shape.size(), " elements of ",
                  entry.type->dtype);
  }
  return entry;
}

/// `data` is where in the file all that follows the header lies.
inline by_name<safetensors_entry> parse_safetensors_header(std::string header, index_range data,
                                                           const std::string& path) {
  by_name<safetensors_entry> entries;
  std::vector<std::pair<std::size_t, std::size_t>> used;
  const auto take = [&](std::string name, const json_view& record) {
    if (name != safetensors_metadata_key) {
      safetensors_entry entry = parse_entry(record, data);
      used.emplace_back(entry.bytes.begin, entry.bytes.end);
      add_once(entries, std::move(name), std::move(entry), record);
    }
  };
  parse_json(std::move(header), path, {{"", take}});

  used.emplace_back(data.end, data.end);
  std::sort(used.begin(), used.end());
  std::size_t next = data.begin;
  for (const auto& [begin, end] : used) {
    if (begin != next) {
      fail_damaged(path, begin < next ? "its tensors overlap" : "no tensor has its data",
                   " at byte ", std::min(begin, next));
    }
    next = end;
  }
  return entries;
}

inline by_name<safetensors_entry> read_safetensors_header(file_reader& file) {
  std::uint64_t length = 0;
  file.read(0, as_writable_bytes(std::span{&length, 1}));
  if (length > file.size() - safetensors_prefix) {
    refuse_impostor(file.path(), read_json_text(file, 0, std::min<std::size_t>(file.size(), 64)));
    fail_damaged(file.path(), "its header would be ", length, " bytes in a file of ", file.size(),
                 ", so it is cut short or no safetensors file");
  }
  return parse_safetensors_header(read_json_text(file, safetensors_prefix, length),
                                  {safetensors_prefix + length, file.size()}, file.path());
}

/// The header of a file whose tensors follow in the order in which they are added.
class safetensors_header {
 public:
  void add(const std::string& name, const stored_type& type, const tensor_shape& shape) {
    add(name, type.dtype, shape, shape.size() * type.bytes);
  }
  void add_rows(const std::string& name, std::size_t rows, std::size_t row_bytes) {
    add(name, "U8", {rows, row_bytes}, rows * row_bytes);
  }

  [[nodiscard]] std::size_t data_bytes() const { return data_bytes_; }

  /// All that comes before the data, which then starts on a multiple of 64 bytes.
  [[nodiscard]] std::string finish(const std::string& path) && {
    text_ += '}';
    text_.resize(round_up(text_.size(), 64), ' ');
    const std::uint64_t length = text_.size() - safetensors_prefix;
    if (length > longest_json) {
      fail("the header of '", path, "' would be ", format_bytes(length), ", and the limit is ",
           format_bytes(longest_json), "; use fewer tensors or shorter names");
    }
    std::memcpy(text_.data(), &length, safetensors_prefix);
    return std::move(text_);
  }

 private:
  void add(const std::string& name, std::string_view dtype, const tensor_shape& shape,
           std::size_t bytes) {
    const std::size_t begin = std::exchange(data_bytes_, data_bytes_ + bytes);
    text_ +=
        concat(",", json(name).dump(), R"(:{"dtype":")", dtype, R"(","shape":)",
               json(shape.extents()).dump(), R"(,"data_offsets":[)", begin, ",", data_bytes_, "]}");
  }

  // Hugging Face's transformers wants to be told that these are PyTorch's conventions.
  std::string text_ = std::string(safetensors_prefix, '\0') + R"({"__metadata__":{"format":"pt"})";
  std::size_t data_bytes_ = 0;
};

/// An entry of an index may take ten bytes in the file, and takes over a hundred in memory.
inline constexpr std::size_t most_indexed_tensors = std::size_t{1} << 20U;

/// The file of each tensor, from a model.safetensors.index.json. Each is in or below its folder.
inline by_name<std::string> parse_safetensors_index(std::string text, const std::string& path) {
  by_name<std::string> files;
  const auto take = [&](std::string name, const json_view& value) {
    std::string file = value.text();
    const std::vector<std::string_view> steps = split(file, '/');
    if (steps.empty() || file.front() == '/' || file.find('\0') != std::string::npos ||
        std::find(steps.begin(), steps.end(), "..") != steps.end()) {
      value.refuse("is said to be in ", in_quotes(file), ", which is no file of this folder");
    }
    if (files.size() == most_indexed_tensors) {
      fail_damaged(path, "it lists more than ", most_indexed_tensors, " tensors");
    }
    add_once(files, std::move(name), std::move(file), value);
  };
  parse_json(std::move(text), path, {{"weight_map", take}});
  return files;
}

}  // namespace shardstep::detail
