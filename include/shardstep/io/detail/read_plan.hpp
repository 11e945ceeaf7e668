#pragma once

// What one rank is to read from which files. A plan is made, and every fault found that can be,
// before the optimizer is touched.

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/detail/file/file_reader.hpp>
#include <shardstep/io/detail/safetensors.hpp>
#include <shardstep/zero/detail/engine/checkpoint_access.hpp>

namespace shardstep::detail {

struct planned_read {
  std::size_t array;
  piece target;
  /// Null for moment blocks.
  const stored_type* type;
  /// Of the target's first element in the file.
  std::size_t offset;

  [[nodiscard]] std::size_t bytes_for(std::size_t elements) const {
    return type != nullptr ? elements * type->bytes
                           : moment_block::count_for(elements) * sizeof(moment_block);
  }
  [[nodiscard]] std::size_t end() const { return offset + bytes_for(target.range.size()); }
};

/// The read of `target` from an entry that starts at element `first` of the tensor.
inline planned_read plan_read(std::size_t array, piece target, const safetensors_entry& entry,
                              std::size_t first) {
  planned_read read{array, target, entry.type, entry.bytes.begin};
  read.offset += read.bytes_for(target.range.begin - first);
  return read;
}

struct planned_file {
  std::string path;
  /// When its header was read.
  file_stamp stamp;
  std::vector<planned_read> reads{};

  void require_unchanged(const file_reader& file) const {
    if (file.stamp() != stamp) {
      fail_damaged(path, "it changed while it was being loaded");
    }
  }
};

using read_plan = std::vector<planned_file>;

inline void read_into(const checkpoint_access& state, planned_file planned) {
  std::vector<planned_read>& reads = planned.reads;
  std::sort(reads.begin(), reads.end(),
            [](const planned_read& a, const planned_read& b) { return a.offset < b.offset; });
  file_reader file(planned.path);
  value_buffer buffer;
  std::vector<moment_block> blocks;
  std::size_t run_end = 0;
  for (auto read = reads.begin(); read != reads.end(); ++read) {
    // Reads that follow each other in the file make one run, within which it pays to read ahead.
    if (run_end < read->end()) {
      run_end = read->end();
      for (auto next = read + 1; next != reads.end() && next->offset <= run_end + io_alignment;
           ++next) {
        run_end = std::max(run_end, next->end());
      }
    }
    for_each_chunk(read->target.range, values_per_copy, [&](index_range part) {
      const std::size_t offset =
          read->offset + read->bytes_for(part.begin - read->target.range.begin);
      const piece target{read->target.tensor, part};
      if (read->type == nullptr) {
        blocks.resize(moment_block::count_for(part.size()));
        file.read(offset, as_writable_bytes(std::span{blocks}), run_end);
        state.states.write_blocks(target, blocks);
      } else {
        file.read(offset, buffer.bytes(part.size(), *read->type), run_end);
        state.write_own(read->array, target, buffer.decode(part.size(), *read->type));
      }
    });
  }
  planned.require_unchanged(file);
}

/// Collective. If this throws, the weights have no values.
inline void execute_read_plan(const checkpoint_access& state, read_plan plan) {
  state.overwrite([&] {
    for (planned_file& file : plan) {
      if (!file.reads.empty()) {
        read_into(state, std::move(file));
      }
    }
  });
}

}  // namespace shardstep::detail
