#pragma once

// Rank 0's side of an export: one safetensors file, or several with an index, as Hugging Face names
// them. They take their names only once all are whole.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <unistd.h>

#include <shardstep/detail/file/file_writer.hpp>
#include <shardstep/io/detail/checkpoint_folder.hpp>

namespace shardstep::detail {

class exported_files {
 public:
  exported_files(const std::string& path, const layout& model,
                 const std::vector<tensor_id>& tensors, format element,
                 const std::function<std::string(const std::string&)>& rename,
                 std::size_t max_file_bytes)
      : path_(path), model_(model), element_(element), may_split_(max_file_bytes > 0) {
    if (const auto found = type_of(path); found != std::filesystem::file_type::regular &&
                                          found != std::filesystem::file_type::not_found) {
      fail("cannot export to '", path,
           "', which is not a file; name one, such as model.safetensors");
    }
    std::vector<safetensors_header> headers(1);
    by_name<std::size_t> file_of;
    for (const tensor_id tensor : tensors) {
      const tensor_spec& spec = model.tensor(tensor);
      const std::size_t before = headers.back().data_bytes();
      const std::size_t bytes = spec.size() * stored_as(tensor).bytes;
      if (may_split_ && before > 0 && bytes > 0 && before + bytes > max_file_bytes) {
        headers.emplace_back();
      }
      const std::string name = rename ? rename(spec.name) : spec.name;
      if (!is_utf8(name) || name == safetensors_metadata_key ||
          !file_of.emplace(name, headers.size() - 1).second) {
        fail("cannot export tensor ", in_quotes(spec.name), " as ", in_quotes(name),
             ", which is taken or not UTF-8; give it another name with name_in_file");
      }
      headers.back().add(name, stored_as(tensor), spec.shape);
    }
    for (safetensors_header& header : headers) {
      const std::string part =
          headers.size() == 1 ? path : part_path(files_.size() + 1, headers.size());
      const std::size_t data_bytes = header.data_bytes();
      files_.push_back({part, std::move(header).finish(part), data_bytes});
    }
    if (files_.size() > 1) {
      files_.push_back({index_path(), index_of_parts(file_of), 0});
    }
    make_folders(parent_of(path));
    // A finished part has no lock, so this holds the one that a single file would have.
    if (files_.size() > 1 && !lock_.emplace(planned_export{path, "", 0}.draft()).is_held()) {
      fail("another job is writing '", path, "'; give each job a path of its own");
    }
    open_next();
  }

  exported_files(const exported_files&) = delete;
  exported_files& operator=(const exported_files&) = delete;
  ~exported_files() {
    for (std::size_t i = published_; i < finished_; ++i) {
      unlink(files_[i].draft().c_str());
    }
  }

  /// Takes the first `count` values of the buffer, which are the next of a tensor.
  void append(tensor_id tensor, value_buffer& buffer, std::size_t count) {
    const float* large = with_element(format_of_tensor(tensor), [&]<class T>(T /*element*/) {
      return first_too_large<T>(buffer.values(count));
    });
    if (large != nullptr) {
      fail("tensor ", in_quotes(model_.tensor(tensor).name), " holds ", *large,
           ", which is too large for ", format_name(element_), "; export in a wider type");
    }
    if (bytes_left_ == 0) {
      close_and_go_on();
    }
    const std::span<const std::byte> bytes = buffer.encode(count, stored_as(tensor));
    writer_->append(bytes);
    bytes_left_ -= bytes.size();
  }

  void finish() {
    while (finished_ < files_.size()) {
      close_and_go_on();
    }
    // An older index must not outlive its parts, or a kill could leave it a mixture of two models.
    if (files_.size() > 1 && is_present(files_[0].path)) {
      remove_file(index_path());
    }
    for (; published_ < files_.size(); ++published_) {
      publish(files_[published_].draft(), files_[published_].path);
    }
    if (may_split_) {
      remove_older_export();
    }
  }

 private:
  struct planned_export {
    std::string path;
    /// A header, or all of the index.
    std::string start;
    std::size_t data_bytes;

    [[nodiscard]] std::string draft() const { return path + ".shardstep-partial"; }
  };

  [[nodiscard]] format format_of_tensor(tensor_id tensor) const {
    return model_.tensor(tensor).keep_fp32 ? format::fp32 : element_;
  }
  [[nodiscard]] const stored_type& stored_as(tensor_id tensor) const {
    return *find_stored_type(&stored_type::name, format_name(format_of_tensor(tensor)));
  }

  [[nodiscard]] std::string index_path() const { return path_ + ".index.json"; }
  [[nodiscard]] std::string part_path(std::size_t number, std::size_t parts) const {
    const std::filesystem::path whole(path_);
    return whole.parent_path() / concat(whole.stem().string(), "-", padded(number, 5), "-of-",
                                        padded(parts, 5), whole.extension().string());
  }

  [[nodiscard]] std::string index_of_parts(const by_name<std::size_t>& file_of) const {
    std::size_t total = 0;
    for (const planned_export& file : files_) {
      total += file.data_bytes;
    }
    if (!is_utf8(std::filesystem::path(path_).filename().string())) {
      fail("cannot export to '", path_,
           "', since an index can only name files in UTF-8; rename it");
    }
    std::string text = concat(R"({"metadata": {"total_size": )", total, "}");
    append_list(text, "weight_map", file_of, [&](std::size_t file) {
      return json(std::filesystem::path(files_[file].path).filename().string());
    });
    return text + "}\n";
  }

  void open_next() {
    const planned_export& next = files_[finished_];
    writer_ = std::make_unique<file_writer>(next.draft(), next.start.size() + next.data_bytes);
    writer_->append(as_bytes(std::span{next.start}));
    bytes_left_ = next.data_bytes;
  }

  /// The last file stays open, and so locked, until it has its name.
  void close_and_go_on() {
    writer_->finish();
    if (++finished_ < files_.size()) {
      open_next();
    }
  }

  static void remove_file(const std::string& path) {
    if (unlink(path.c_str()) != 0 && errno != ENOENT) {
      fail_on_file("remove", path);
    }
  }

  /// A reader would take the single file or the index of an export that was split differently.
  void remove_older_export() const {
    remove_file(files_.size() == 1 ? index_path() : path_);
    const std::size_t stem = std::filesystem::path(path_).stem().string().size();
    for (const std::string& name : names_in(parent_of(path_))) {
      const std::string_view numbers = std::string_view{name}.substr(std::min(stem, name.size()));
      const std::size_t parts = number_following(numbers, "-of-");
      const std::string part = part_path(number_following(numbers, "-"), parts);
      if (parts != files_.size() - 1 && std::filesystem::path(part).filename() == name) {
        remove_file(part);
      }
    }
  }

  std::string path_;
  const layout& model_;
  format element_;
  bool may_split_;
  std::optional<locked_file> lock_;
  std::vector<planned_export> files_;
  /// How many of them are whole, and how many have their names.
  std::size_t finished_ = 0;
  std::size_t published_ = 0;
  std::unique_ptr<file_writer> writer_;
  std::size_t bytes_left_ = 0;
};

}  // namespace shardstep::detail
