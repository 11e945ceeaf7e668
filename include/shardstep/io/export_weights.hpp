#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>

#include <shardstep/core/element.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/detail/file/file_writer.hpp>
#include <shardstep/detail/file/folders.hpp>
#include <shardstep/io/detail/safetensors.hpp>
#include <shardstep/io/detail/tensor_match.hpp>
#include <shardstep/io/detail/together.hpp>
#include <shardstep/zero/optimizer_state.hpp>

namespace shardstep {

struct export_options {
  tensor_renamer name_in_file{};
};

namespace detail {

/// Rank 0's side of an export: a file that takes its name only once it is whole.
class exported_file {
 public:
  exported_file(const std::string& path, const layout& model, const stored_type& type,
                const tensor_renamer& rename)
      : path_(path), draft_(path + ".shardstep-partial"), type_(&type) {
    if (const auto found = type_of(path); found != std::filesystem::file_type::regular &&
                                          found != std::filesystem::file_type::not_found) {
      fail("cannot export to '", path,
           "', which is not a file; name one, such as model.safetensors");
    }
    safetensors_header header;
    std::set<std::string> names{std::string{safetensors_metadata_key}};
    for (const tensor_id tensor : model.tensors()) {
      const tensor_spec& spec = model.tensor(tensor);
      const std::string name = rename ? rename(spec.name) : spec.name;
      if (!is_utf8(name) || !names.insert(name).second) {
        fail("cannot export tensor ", in_quotes(spec.name), " as ", in_quotes(name),
             ", which is taken or not UTF-8; give it another name with name_in_file");
      }
      header.add(name, type, spec.shape);
    }
    const std::size_t data_bytes = header.data_bytes();
    const std::string start = std::move(header).finish(path);
    make_folders(parent_of(path));
    file_ = std::make_unique<file_writer>(draft_, start.size() + data_bytes);
    file_->append(as_bytes(std::span{start}));
  }

  /// Takes the first `count` values of the buffer.
  void append(const tensor_spec& spec, value_buffer& buffer, std::size_t count) {
    const std::span<const std::byte> bytes = buffer.encode(count, *type_);
    if (!type_->is_fp32()) {
      const std::span<float> rounded = rounded_.values(count);
      type_->decode(bytes.data(), rounded);
      require_in_range(spec, buffer.values(count), rounded);
    }
    file_->append(bytes);
  }

  void finish() {
    file_->finish();
    publish(draft_, path_);
  }

 private:
  void require_in_range(const tensor_spec& spec, std::span<const float> values,
                        std::span<const float> rounded) const {
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!is_finite_float(rounded[i]) && is_finite_float(values[i])) {
        fail("tensor ", in_quotes(spec.name), " holds ", values[i], ", which is too large for ",
             type_->name, "; export in a wider type");
      }
    }
  }

  std::string path_;
  std::string draft_;
  const stored_type* type_;
  value_buffer rounded_;
  std::unique_ptr<file_writer> file_;
};

/// The weights pass through rank 0, so the ranks need not share a file system. They meet after each
/// part, so none waits long however large the model is.
inline void export_state(optimizer_state& state, const std::string& path, const stored_type& type,
                         const export_options& options) {
  const team& members = state.members();
  state.settle();
  members.agree({operation::export_weights, 0,
                 checksum_of_text(path, checksum_of_text(std::string{type.name}))});
  std::unique_ptr<exported_file> file;
  together(members, [&] {
    require_a_path(path, "export");
    state.require_weights("export");
    if (is_first_rank(members)) {
      file = std::make_unique<exported_file>(path, members.model(), type, options.name_in_file);
    }
  });
  value_buffer buffer;
  for (const tensor_id tensor : members.model().tensors()) {
    const tensor_spec& spec = members.model().tensor(tensor);
    for_each_chunk({0, spec.size()}, values_per_copy, [&](index_range part) {
      state.read_weights({tensor, part}, buffer.values(part.size()));
      on_first_rank(members, [&] { file->append(spec, buffer, part.size()); });
    });
  }
  members.require_sound_files();
  on_first_rank(members, [&] { file->finish(); });
}

}  // namespace detail

/// Collective. Writes the full-precision weights, rounded to `Element`, as one ordinary safetensors
/// file. That replaces any file of its name in one step, once it is whole.
template <element_type Element = float, zero_optimizer Optimizer>
void export_weights(Optimizer& optimizer, const std::filesystem::path& file,
                    const export_options& options = {}) {
  detail::export_state(
      *detail::state_of(optimizer), detail::normal_path(file),
      *detail::find_stored_type(&detail::stored_type::name, detail::element_name<Element>),
      options);
}

}  // namespace shardstep
