#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

// There is then no library to link, and no symbol that could clash with the caller's own xxHash.
#ifndef XXH_INLINE_ALL
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

static_assert(XXH_VERSION_NUMBER >= 800, "shardstep: XXH3 is stable from xxHash 0.8; upgrade it");

namespace shardstep::detail {

inline std::uint64_t xxh3(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

/// The XXH3 of each `stretch` bytes of a stream, so that many ranks can share the checking of one
/// file. The last stretch may be shorter.
class stretch_checksums {
 public:
  explicit stretch_checksums(std::size_t stretch) : stretch_(stretch) {
    XXH3_64bits_reset(&state_);
  }

  void add(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const std::size_t count = std::min(bytes.size(), stretch_ - open_bytes_);
      XXH3_64bits_update(&state_, bytes.data(), count);
      bytes = bytes.subspan(count);
      open_bytes_ += count;
      if (open_bytes_ == stretch_) {
        close_stretch();
      }
    }
  }

  [[nodiscard]] std::vector<std::uint64_t> finish() {
    if (open_bytes_ > 0) {
      close_stretch();
    }
    return std::move(sums_);
  }

 private:
  void close_stretch() {
    sums_.push_back(XXH3_64bits_digest(&state_));
    XXH3_64bits_reset(&state_);
    open_bytes_ = 0;
  }

  XXH3_state_t state_{};
  std::size_t stretch_;
  std::size_t open_bytes_ = 0;
  std::vector<std::uint64_t> sums_;
};

}  // namespace shardstep::detail
