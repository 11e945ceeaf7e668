#pragma once

// Writes one rank's files of a checkpoint.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/detail/file/file_writer.hpp>
#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/zero/detail/store/side_reader.hpp>

namespace shardstep::detail {

/// A part is a rank's slices, even at a stage at which it holds more. Once built, this may be used
/// on any thread, for as long as the arrays that it reads do not change.
class part_writer {
 public:
  part_writer(const checkpoint_access& state, const manifest& saved)
      : model_(state.model()),
        weights_(state.weights.arrays),
        checksum_bytes_(saved.checksum_bytes),
        values_reader_(*state.weights.queue),
        remainders_reader_(*state.weights.queue) {
    state.weights.queue.synchronize();
    state.states.queue.synchronize();
    for (const std::size_t array : saved.arrays()) {
      planned_part& file =
          files_.emplace_back(planned_part{array, part_file_name(array, state.rank())});
      for (const tensor_id tensor : model_.tensors()) {
        const piece mine{tensor, state.split().slice_of(tensor, state.split().rank())};
        const auto stored = saved.tensors.find(model_.tensor(tensor).name);
        if (!mine.range.empty() && stored != saved.tensors.end() &&
            saved.holds(array, stored->second)) {
          file.entries.push_back(entry_for(state, saved, array, mine));
        }
      }
    }
  }

  /// Copies all that a step would change into `room`, and reads it from there afterwards.
  void take_snapshot(std::span<std::byte> room) {
    const auto copy = [&](source& from, piece whole) {
      std::byte* const start = room.data();
      for_each_chunk(whole.range, values_per_copy, [&](index_range part) {
        const std::span<std::byte> bytes = values_reader_.view(*from.array, {whole.tensor, part});
        std::ranges::copy(bytes, room.begin());
        // The room counts each piece in whole blocks, so it has enough to align the next.
        room = room.subspan(round_up(bytes.size(), alignof(std::max_align_t)));
      });
      from.snapshot = start;
    };
    for (planned_part& file : files_) {
      for (entry& each : file.entries) {
        for (source* from : {&each.values, &each.remainders}) {
          if (from->array != nullptr && !model_.tensor(each.mine.tensor).frozen) {
            copy(*from, each.mine);
          }
        }
      }
    }
  }

  /// Returns once the files are on the disk. They are in the order of the manifest's arrays.
  [[nodiscard]] std::vector<stored_file> write(const std::string& folder) {
    std::vector<stored_file> written;
    written.reserve(files_.size());
    for (const planned_part& file : files_) {
      written.push_back(write(file, path_in(folder, file.name)));
    }
    return written;
  }

 private:
  struct source {
    const shard_array* array = nullptr;
    /// Where the snapshot has the entry's first element, if it does.
    std::byte* snapshot = nullptr;
  };

  struct entry {
    piece mine;
    /// As the file has it. It is null for moment blocks.
    const stored_type* type;
    source values;
    /// Only split weights have these.
    source remainders{};
  };

  struct planned_part {
    std::size_t array;
    std::string name;
    std::vector<entry> entries{};
  };

  static const stored_type* type_named(std::string_view name) {
    return name == stored_fp24.name ? &stored_fp24 : find_stored_type(&stored_type::name, name);
  }

  [[nodiscard]] entry entry_for(const checkpoint_access& state, const manifest& saved,
                                std::size_t array, piece mine) const {
    if (array != weights_array) {
      const shard_array& held =
          array == ema_array
              ? state.ema->array
              : state.states.array_of(mine.tensor, array == moments_array ? 0 : array - 1);
      return {mine, type_named(format_name(held.type())), {&held}};
    }
    const shard_array& precise = weights_.authoritative(mine.tensor);
    const stored_type* type = type_named(
        model_.tensor(mine.tensor).frozen ? format_name(precise.type()) : saved.weights_type);
    return weight_arrays::is_remainder(precise)
               ? entry{mine, type, {&weights_.updated()}, {&precise}}
               : entry{mine, type, {&precise}};
  }

  [[nodiscard]] stored_file write(const planned_part& planned, const std::string& path) {
    safetensors_header header;
    for (const entry& each : planned.entries) {
      const std::string key = part_key(model_.tensor(each.mine.tensor).name, each.mine.range);
      const std::size_t count = each.mine.range.size();
      if (each.type == nullptr) {
        header.add_rows(key, moment_block::count_for(count), sizeof(moment_block));
      } else if (each.type == &stored_fp24) {
        header.add_rows(key, count, stored_fp24.bytes);
      } else {
        header.add(key, *each.type, {count});
      }
    }
    const std::size_t data_bytes = header.data_bytes();
    const std::string start = std::move(header).finish(path);

    file_writer file(path, start.size() + data_bytes);
    stretch_checksums sums(checksum_bytes_);
    const auto append = [&](std::span<const std::byte> bytes) {
      sums.add(bytes);
      file.append(bytes);
    };
    append(as_bytes(std::span{start}));
    for (const entry& each : planned.entries) {
      for_each_chunk(each.mine.range, values_per_copy, [&](index_range part) {
        append(planned.array == weights_array ? encode_weights(each, part)
                                              : view(each, each.values, part, values_reader_));
      });
    }
    file.finish();
    return {start.size() + data_bytes, sums.finish()};
  }

  static std::span<std::byte> view(const entry& whole, const source& from, index_range part,
                                   side_reader& reader) {
    if (from.snapshot == nullptr) {
      return reader.view(*from.array, {whole.mine.tensor, part});
    }
    const array_width width = from.array->width();
    return {from.snapshot + width.bytes_for(part.begin - whole.mine.range.begin),
            width.bytes_for(part.size())};
  }

  [[nodiscard]] std::span<const std::byte> encode_weights(const entry& whole, index_range part) {
    const std::span<std::byte> held = view(whole, whole.values, part, values_reader_);
    const stored_type& held_type = *type_named(format_name(whole.values.array->type()));
    if (&held_type == whole.type) {
      if (held_type.is_fp32()) {
        require_loadable(whole.mine.tensor, bytes_as<float>(held));
      }
      return held;
    }
    const std::span<float> values = buffer_.values(part.size());
    if (whole.remainders.array == nullptr) {
      held_type.decode(held.data(), values);
    } else {
      const std::span<std::byte> rest = view(whole, whole.remainders, part, remainders_reader_);
      whole.remainders.array->type() == format::remainder8
          ? split_weights{bytes_as<bf16>(held), bytes_as<std::int8_t>(rest)}.read(values)
          : split_weights{bytes_as<bf16>(held), bytes_as<std::int16_t>(rest)}.read(values);
    }
    require_loadable(whole.mine.tensor, values);
    return buffer_.encode(part.size(), *whole.type);
  }

  /// A load would refuse such a weight, and `keep` would trade good checkpoints for that one.
  void require_loadable(tensor_id tensor, std::span<const float> weights) const {
    if (const float* large = weights_.first_too_large(tensor, weights)) {
      fail("cannot save: the weight ", in_quotes(model_.tensor(tensor).name), " has reached ",
           *large, ", which is not finite in ", format_name(weights_.trained.type()),
           "; go back to an earlier checkpoint, or keep these weights with export_weights<float>");
    }
  }

  const layout& model_;
  const weight_arrays& weights_;
  std::size_t checksum_bytes_;
  side_reader values_reader_;
  side_reader remainders_reader_;
  value_buffer buffer_;
  std::vector<planned_part> files_;
};

}  // namespace shardstep::detail
