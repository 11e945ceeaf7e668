#pragma once

// Exporting: each weight is sent once, to rank 0, so the ranks need not share a file system. They
// meet now and then, so none waits long however large the model is.

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <shardstep/io/detail/exported_files.hpp>
#include <shardstep/io/weights.hpp>
#include <shardstep/zero/detail/engine/checkpoint_access.hpp>

namespace shardstep::detail {

/// Collective.
inline void write_weights(const checkpoint_access& state, const std::string& path, format element,
                          const std::vector<tensor_id>& tensors, const export_options& options) {
  std::unique_ptr<exported_files> file;
  state.ranks.all_or_none([&] {
    require_a_path(path, "export");
    state.weights.require_initialized("export");
    if (tensors.empty() && options.include) {
      fail("cannot export to '", path, "': `include` chooses none of the ",
           state.model().tensors().size(), " tensors; check the names that it tests");
    }
    if (state.is_first_rank()) {
      file = std::make_unique<exported_files>(path, state.model(), tensors, element,
                                              options.name_in_file, options.max_file_bytes);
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
  for (const tensor_id tensor : tensors) {
    for_each_chunk({0, state.model().tensor(tensor).size()}, values_per_copy,
                   [&](index_range part) {
                     state.read_for_export({tensor, part}, buffer.values(part.size()));
                     try {
                       if (file && !failure) {
                         file->append(tensor, buffer, part.size());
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
  optimizer.files.before_saving();
  const checkpoint_access state(optimizer);
  const profiler_range range = state.mark_saving();
  const std::string normal = normal_path(file);
  std::vector<tensor_id> tensors = state.model().tensors();
  std::erase_if(tensors, [&](tensor_id tensor) {
    return options.include && !options.include(state.model().tensor(tensor));
  });
  const std::uint64_t arguments =
      checksum(as_bytes(std::span{tensors}),
               checksum(concat(normal, format_name(element)), options.max_file_bytes));
  state.ranks.call({operation::export_weights, 0, arguments},
                   [&] { write_weights(state, normal, element, tensors, options); });
}

}  // namespace shardstep::detail
