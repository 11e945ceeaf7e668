#pragma once

// What one rank is to read from which files. A plan is made, and every fault found that can be,
// before the optimizer is touched.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <iterator>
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

inline void extend(read_plan& plan, read_plan more) {
  std::ranges::move(more, std::back_inserter(plan));
}

/// Whether a finite weight of this type may be too large for the optimizer's working type.
inline bool may_overflow(const planned_read& read, format working) {
  if (read.array != weights_array || read.type->name == format_name(working)) {
    return false;
  }
  return read.type->name == "fp64" || (working != format::fp32 && read.type->name != "fp16");
}

/// The values of a part of a read, whose bytes are in `buffer`. Throws if fp32 cannot hold one.
inline std::span<const float> decode_values(const layout& model, const planned_read& read,
                                            value_buffer& buffer, std::size_t count) {
  const std::span<const float> values = buffer.decode(count, *read.type);
  for (std::size_t i = 0; read.type->bytes == sizeof(double) && i < count; ++i) {
    double stored = 0;
    std::memcpy(&stored, &buffer.bytes(count, *read.type)[i * sizeof stored], sizeof stored);
    if (!is_finite_float(values[i]) && std::isfinite(stored)) {
      fail_too_large(concat("tensor '", model.tensor(read.target.tensor).name, "'"), stored,
                     "fp32");
    }
  }
  return values;
}

/// A `trial` only checks that the weights are in range, and changes nothing.
inline void read_into(const checkpoint_access& state, planned_file planned, bool trial) {
  std::vector<planned_read>& reads = planned.reads;
  std::erase_if(reads, [&](const planned_read& read) {
    return trial && !may_overflow(read, state.weights.arrays.of(read.target.tensor).type());
  });
  if (reads.empty()) {
    return;
  }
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
        const auto values = decode_values(state.model(), *read, buffer, part.size());
        trial ? state.weights.arrays.require_in_range(target.tensor, values)
              : state.write_own(read->array, target, values);
      }
    });
  }
  planned.require_unchanged(file);
}

/// Collective. Throws `usage_error` if the plan would set a weight that is out of range. It takes a
/// pass over the weights, so it is for when a refusal halfway through the load would lose
/// something.
inline void try_read_plan(const checkpoint_access& state, const read_plan& plan) {
  state.ranks.all_or_none([&] {
    for (const planned_file& file : plan) {
      read_into(state, file, /*trial=*/true);
    }
  });
}

/// Collective. `afterwards` may set more of this rank's slices. If this throws, the weights have no
/// values.
inline void execute_read_plan(
    const checkpoint_access& state, read_plan plan, function_ref<void()> afterwards = [] {}) {
  state.overwrite([&] {
    for (planned_file& file : plan) {
      read_into(state, std::move(file), /*trial=*/false);
    }
    afterwards();
  });
}

}  // namespace shardstep::detail
