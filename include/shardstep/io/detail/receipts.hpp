#pragma once

// How a save in the background ends without a collective, which only the trainer's thread may make.
// Each rank leaves a receipt in the draft once its files are on the disk, and the one that then
// finds all receipts completes the checkpoint. So no rank ever waits for another.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <unistd.h>

#include <shardstep/detail/file/file_reader.hpp>
#include <shardstep/detail/file/file_writer.hpp>
#include <shardstep/io/detail/checkpoint_folder.hpp>

namespace shardstep::detail {

/// It has 64-bit words: the size of each file, followed by its checksums.
inline void leave_receipt(const std::string& draft, std::size_t part,
                          const std::vector<stored_file>& files) {
  std::vector<std::uint64_t> words;
  for (const stored_file& file : files) {
    words.push_back(file.bytes);
    words.insert(words.end(), file.checksums.begin(), file.checksums.end());
  }
  const std::string path = path_in(draft, receipt_name(part));
  file_writer receipt(concat(path, draft_suffix), words.size() * sizeof words[0]);
  receipt.append(as_bytes(std::span{words}));
  receipt.finish();
  if (std::rename(concat(path, draft_suffix).c_str(), path.c_str()) != 0) {
    fail_on_file("create", path);
  }
}

inline void read_receipt(const std::string& draft, std::size_t part, manifest& saved) {
  file_reader receipt(path_in(draft, receipt_name(part)));
  std::size_t offset = 0;
  const auto take = [&](std::span<std::uint64_t> words) {
    receipt.read(offset, as_writable_bytes(words));
    offset += words.size_bytes();
  };
  for (const std::size_t array : saved.arrays()) {
    std::uint64_t bytes = 0;
    take({&bytes, 1});
    stored_file& file = saved.files[part_file_name(array, part)] = {bytes};
    file.checksums.resize(divide_up(bytes, saved.checksum_bytes));
    take(file.checksums);
  }
}

/// If all receipts are there, adds their files to the manifest. Several ranks may get that far, but
/// only one can remove the first receipt, and only that one is told true.
inline bool claim_receipts(const std::string& draft, manifest& saved) {
  try {
    refresh_folders(draft);
    if (std::cmp_less(std::ranges::count_if(names_in(draft), is_receipt), saved.parts)) {
      return false;
    }
    for (std::size_t part = 0; part < saved.parts; ++part) {
      read_receipt(draft, part, saved);
    }
  } catch (const io_error&) {
    return false;  // Another rank was quicker. If not, `finish_saving` does without receipts.
  }
  return unlink(path_in(draft, receipt_name(0)).c_str()) == 0;
}

inline void remove_receipts(const std::string& draft) {
  for (const std::string& name : names_in(draft)) {
    if (is_receipt(name)) {
      unlink(path_in(draft, name).c_str());
    }
  }
}

}  // namespace shardstep::detail
