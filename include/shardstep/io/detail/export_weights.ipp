#pragma once

// Exporting: each weight is sent once, to rank 0, so the ranks need not share a file system. They
// meet now and then, so none waits long however large the model is.

#include <cstddef>
#include <exception>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>

#include <shardstep/core/float_math.hpp>
#include <shardstep/detail/file/file_writer.hpp>
#include <shardstep/detail/file/folders.hpp>
#include <shardstep/io/detail/safetensors.hpp>
#include <shardstep/io/weights.hpp>
#include <shardstep/zero/detail/engine/checkpoint_access.hpp>

namespace shardstep::detail {

/// Rank 0's side of an export: a file that takes its name only once it is whole.
class exported_file {
 public:
  exported_file(const std::string& path, const layout& model, format element,
                const tensor_renamer& rename)
      : path_(path), draft_(path + ".shardstep-partial"), element_(element) {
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
      header.add(name, *type_, spec.shape);
    }
    const std::size_t data_bytes = header.data_bytes();
    const std::string start = std::move(header).finish(path);
    make_folders(parent_of(path));
    file_ = std::make_unique<file_writer>(draft_, start.size() + data_bytes);
    file_->append(as_bytes(std::span{start}));
  }

  /// Takes the first `count` values of the buffer.
  void append(const tensor_spec& spec, value_buffer& buffer, std::size_t count) {
    const float* large = with_element(
        element_, [&]<class T>(T /*element*/) { return first_too_large<T>(buffer.values(count)); });
    if (large != nullptr) {
      fail("tensor ", in_quotes(spec.name), " holds ", *large, ", which is too large for ",
           type_->name, "; export in a wider type");
    }
    file_->append(buffer.encode(count, *type_));
  }

  void finish() {
    file_->finish();
    publish(draft_, path_);
  }

 private:
  std::string path_;
  std::string draft_;
  format element_;
  const stored_type* type_ = find_stored_type(&stored_type::name, format_name(element_));
  std::unique_ptr<file_writer> file_;
};

/// Collective.
inline void write_weights(const checkpoint_access& state, const std::string& path, format element,
                          const export_options& options) {
  std::unique_ptr<exported_file> file;
  state.ranks.all_or_none([&] {
    require_a_path(path, "export");
    state.weights.require_initialized("export");
    if (state.is_first_rank()) {
      file = std::make_unique<exported_file>(path, state.model(), element, options.name_in_file);
    }
  });
  // After a failure rank 0 goes on receiving, until the meeting at which it can tell the others.
  constexpr std::size_t values_between_meetings = 16 * values_per_copy;
  std::exception_ptr failure;
  std::size_t values_sent = 0;
  const auto meet = [&] {
    state.ranks.all_or_none([&] { failure ? std::rethrow_exception(failure) : void(); });
    values_sent = 0;
  };
  value_buffer buffer;
  for (const tensor_id tensor : state.model().tensors()) {
    const tensor_spec& spec = state.model().tensor(tensor);
    for_each_chunk({0, spec.size()}, values_per_copy, [&](index_range part) {
      state.read_for_export({tensor, part}, buffer.values(part.size()));
      try {
        if (file && !failure) {
          file->append(spec, buffer, part.size());
        }
      } catch (...) {
        failure = std::current_exception();
      }
      values_sent += part.size();
      if (values_sent >= values_between_meetings) {
        meet();
      }
    });
  }
  meet();
  state.on_first_rank([&] { file->finish(); });
}

SHARDSTEP_DETAIL_BODY void export_from(engine& optimizer, const std::filesystem::path& file,
                                       format element, const export_options& options) {
  const checkpoint_access state(optimizer);
  const profiler_range range = state.mark_saving();
  const std::string normal = normal_path(file);
  state.ranks.call({operation::export_weights, 0, checksum(normal, checksum(format_name(element)))},
                   [&] { write_weights(state, normal, element, options); });
}

}  // namespace shardstep::detail
