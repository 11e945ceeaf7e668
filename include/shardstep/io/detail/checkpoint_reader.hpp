#pragma once

// From a checkpoint's folder to a plan that is known to be good.

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardstep/detail/file/file_reader.hpp>
#include <shardstep/detail/file/folders.hpp>
#include <shardstep/io/detail/checksums.hpp>
#include <shardstep/io/detail/manifest.hpp>
#include <shardstep/io/detail/read_plan.hpp>
#include <shardstep/io/detail/same_files.hpp>
#include <shardstep/io/detail/tensor_match.hpp>

namespace shardstep::detail {

/// For each tensor of a layout, its name and record in a manifest; null if there is none.
using found_tensors = decltype(tensor_match<stored_tensor>::found);

/// Whether a load wants an array of a tensor. Empty: it wants all.
using array_filter = std::function<bool(std::size_t array, tensor_id)>;

/// Collective. Throws unless every rank finds the same one.
inline manifest read_manifest(const checkpoint_access& state, const std::string& checkpoint) {
  const std::string text =
      seen_by_all(state, checkpoint, [&] { return read_manifest_text(checkpoint); });
  manifest saved;
  state.ranks.all_or_none(
      [&] { saved = parse_manifest(text, path_in(checkpoint, manifest_name)); });
  return saved;
}

/// Checks some of a file's stretches, by their numbers.
inline void verify_file(const std::string& path, const stored_file& expected,
                        std::size_t checksum_bytes, index_range stretches) {
  file_reader file(path);
  if (file.size() != expected.bytes) {
    fail_damaged(path, "it has ", file.size(), " bytes, where ", expected.bytes, " were saved");
  }
  const auto bytes_of_stretches = [&](index_range numbers) {
    return index_range{numbers.begin * checksum_bytes, numbers.end * checksum_bytes}.clipped_to(
        {0, file.size()});
  };
  for (std::size_t number = stretches.begin; number < stretches.end; ++number) {
    const index_range bytes = bytes_of_stretches({number, number + 1});
    stretch_checksums sum(checksum_bytes);
    file.visit(bytes, bytes_of_stretches(stretches).end,
               [&](std::span<const std::byte> some) { sum.add(some); });
    if (sum.finish().front() != expected.checksums[number]) {
      fail_damaged(path, "bytes ", bytes.begin, " to ", bytes.end,
                   " are not those that were saved, so it was altered or is from another save");
    }
  }
}

/// Checks this rank's share of the files of some `arrays`. The shares of the `readers`
/// cover them, whatever the number of ranks that saved.
inline void verify_share(const file_readers& readers, const std::string& checkpoint,
                         const manifest& saved, const std::vector<std::size_t>& arrays) {
  const auto for_each_file = [&](auto visit) {
    for (std::size_t part = 0; part < saved.parts; ++part) {
      for (const std::size_t array : arrays) {
        visit(*saved.files.find(part_file_name(array, part)));
      }
    }
  };
  std::size_t total = 0;
  for_each_file([&](const auto& file) { total += file.second.checksums.size(); });
  const index_range share = readers.share_of(total);
  std::size_t first = 0;
  for_each_file([&](const auto& file) {
    const std::size_t count = file.second.checksums.size();
    if (const index_range mine = share.clipped_to({first, first + count}); !mine.empty()) {
      verify_file(path_in(checkpoint, file.first), file.second, saved.checksum_bytes,
                  {mine.begin - first, mine.end - first});
    }
    first += count;
  });
}

/// The read of `target` from a part's entry for the elements `held`; empty if it is not that.
inline std::optional<planned_read> read_from_part(std::size_t array, piece target,
                                                  safetensors_entry entry, index_range held) {
  if (array == moments_array) {
    if (!entry.has_rows(moment_block::count_for(held.size()), sizeof(moment_block))) {
      return std::nullopt;
    }
  } else if (entry.has_rows(held.size(), stored_fp24.bytes)) {
    entry.type = &stored_fp24;
  } else if (entry.type == nullptr || entry.shape.size() != held.size()) {
    return std::nullopt;
  }
  return plan_read(array, target, entry, held.begin);
}

/// Opens only the files that have some of this rank's slices.
inline read_plan plan_share(const partition& split, const std::string& checkpoint,
                            const manifest& saved, const found_tensors& found,
                            const std::vector<std::size_t>& arrays, const array_filter& wants) {
  std::map<std::size_t, std::vector<piece>> wanted_from_part;
  for (const tensor_id tensor : split.layout().tensors()) {
    const auto* stored = found[index_of(tensor)];
    const std::size_t size = stored != nullptr ? stored->second.shape.size() : 0;
    for (index_range left = split.slice_of(tensor, split.rank()).clipped_to({0, size});
         !left.empty();) {
      const std::size_t part = stored->second.part_of(left.begin);
      const index_range there = left.clipped_to(stored->second.elements_in(part));
      wanted_from_part[part].push_back({tensor, there});
      left.begin = there.end;
    }
  }

  read_plan plan;
  for (const auto& [part, pieces] : wanted_from_part) {
    for (std::size_t i = arrays.size(); i-- > 0;) {  // In the order that states are written in.
      const std::size_t array = arrays[i];
      file_reader file(path_in(checkpoint, part_file_name(array, part)));
      planned_file& planned = plan.emplace_back(planned_file{file.path(), file.stamp()});
      const by_name<safetensors_entry> entries = read_safetensors_header(file);
      for (const piece& wanted : pieces) {
        const auto& [name, stored] = *found[index_of(wanted.tensor)];
        if (!saved.holds(array, stored) || (wants && !wants(array, wanted.tensor))) {
          continue;
        }
        const index_range held = stored.elements_in(part);
        const auto entry = entries.find(part_key(name, held));
        const auto read = entry == entries.end()
                              ? std::nullopt
                              : read_from_part(array, wanted, entry->second, held);
        if (!read) {
          fail_damaged(file.path(), "it lacks ", in_quotes(part_key(name, held)),
                       ", so it was altered or is from another save");
        }
        planned.reads.push_back(*read);
      }
    }
  }
  return plan;
}

/// Collective. Planning comes first: a file that changes after it is then noticed by its stamp.
inline read_plan verified_plan(const checkpoint_access& state, const std::string& checkpoint,
                               const manifest& saved, const found_tensors& found,
                               const std::vector<std::size_t>& arrays,
                               const array_filter& wants = {}) {
  read_plan plan;
  state.ranks.all_or_none(
      [&] { plan = plan_share(state.split(), checkpoint, saved, found, arrays, wants); });
  const file_readers readers(state, path_in(checkpoint, manifest_name));
  state.ranks.all_or_none([&] { verify_share(readers, checkpoint, saved, arrays); });
  state.ranks.all_or_none([&] {  // That took long, and another job may be removing old checkpoints.
    for (const planned_file& planned : plan) {
      planned.require_unchanged(file_reader(planned.path));
    }
  });
  return plan;
}

}  // namespace shardstep::detail
