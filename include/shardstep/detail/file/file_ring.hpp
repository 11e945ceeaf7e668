#pragma once

// A pipelined pass over arrays that are offloaded to disk, as an optimizer step makes.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/core/array_width.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/coverage.hpp>
#include <shardstep/detail/file/io_queue.hpp>
#include <shardstep/detail/file/scratch_file.hpp>

namespace shardstep::detail {

/// One file of a pass, and whether the pass reads and writes it.
struct file_stream {
  const scratch_file* file;
  array_width width;
  bool is_read;
  bool is_written;
  /// Which of the pass's elements it has, in whole granules.
  coverage covered{};
};

/// Takes files through a fixed ring of buffers, a chunk of elements at a time, so that transfers
/// overlap the caller's work:
///
///   reading   chunks c + 1 and c + 2
///   caller    chunk c
///   writing   chunk c - 1
class file_ring {
 public:
  static constexpr std::size_t depth = 4;

  /// The fewest elements of this width that fill whole aligned blocks. It is a power of two, and
  /// a chunk's size must be a multiple of it.
  static constexpr std::size_t granule_of(array_width width) {
    return io_alignment / std::gcd(io_alignment, width.bytes) * width.elements;
  }

  /// The elements in a chunk: at most `wanted`, and few enough that the ring is no more than an
  /// eighth of the files, but at least one `granule`.
  static constexpr std::size_t chunk_size_for(std::size_t elements, std::size_t wanted,
                                              std::size_t granule) {
    const std::size_t most = std::min({wanted, elements / (8 * depth), std::size_t{1} << 28U});
    return std::max(granule, most / granule * granule);
  }

  /// The host memory that a ring takes. `chunk_bytes` is the size of one chunk of all the files.
  static constexpr std::size_t footprint(std::size_t elements, std::size_t chunk_size,
                                         std::size_t chunk_bytes) {
    return io_buffer::footprint(std::min(depth, divide_up(elements, chunk_size)) * chunk_bytes);
  }

  /// `bytes` is the `footprint` of a ring for these files.
  file_ring(std::vector<file_stream> streams, std::size_t elements, std::size_t chunk_size,
            std::size_t bytes, bool try_uring, std::pmr::memory_resource* memory)
      : streams_(std::move(streams)),
        chunk_size_(chunk_size),
        chunks_(divide_up(elements, chunk_size)),
        buffers_(bytes - io_alignment, memory),
        queue_(std::make_unique<io_queue>(depth * streams_.size(),
                                          try_uring ? io_method::uring : io_method::thread)) {}

  /// Describes the method to the user, such as "io_uring, direct I/O".
  [[nodiscard]] std::string method() const {
    const bool direct = std::all_of(streams_.begin(), streams_.end(),
                                    [](const file_stream& s) { return s.file->is_direct(); });
    return queue_->name() + (direct ? ", direct I/O" : ", through the page cache");
  }

  /// The address of an element of `file` while `pass` has its chunk in the ring.
  [[nodiscard]] std::byte* staged(const scratch_file* file, std::size_t element) const {
    const auto stream = std::find_if(streams_.begin(), streams_.end(),
                                     [&](const file_stream& s) { return s.file == file; });
    const std::span<std::byte> chunk =
        buffer(element / chunk_size_, static_cast<std::size_t>(stream - streams_.begin()));
    return chunk.data() +
           stream->width.bytes_for(
               stream->covered.stored({element - (element % chunk_size_), element}).size());
  }

  /// Calls `work(chunk)` for each chunk in turn, and returns when all are written. No transfer is
  /// in flight afterwards, even if this throws. Unless it `writes`, the files are only read.
  template <class Work>
  void pass(Work work, bool writes = true) const {
    try {
      for (std::size_t chunk = 0; chunk < std::min(depth - 1, chunks_); ++chunk) {
        start(chunk, io_direction::read);
      }
      for (std::size_t chunk = 0; chunk < chunks_; ++chunk) {
        wait(chunk);
        work(chunk);
        if (writes) {
          start(chunk, io_direction::write);
        }
        if (const std::size_t ahead = chunk + depth - 1; ahead < chunks_) {
          wait(ahead);  // The previous chunk is being written from the same buffers.
          start(ahead, io_direction::read);
        }
      }
      for (std::size_t slot = 0; slot < depth; ++slot) {
        wait(slot);
      }
      for (const file_stream& stream : streams_) {
        stream.file->confirm_writes();
      }
    } catch (...) {
      drain();
      throw;
    }
  }

 private:
  /// The bytes of one chunk of the streams before this one.
  [[nodiscard]] std::size_t bytes_before(std::size_t stream) const {
    std::size_t bytes = 0;
    for (const file_stream& earlier : std::span{streams_}.first(stream)) {
      bytes += earlier.width.bytes_for(chunk_size_);
    }
    return bytes;
  }

  [[nodiscard]] std::span<std::byte> buffer(std::size_t chunk, std::size_t stream) const {
    return buffers_.span().subspan(
        chunk % depth * bytes_before(streams_.size()) + bytes_before(stream),
        streams_[stream].width.bytes_for(chunk_size_));
  }

  [[nodiscard]] std::size_t tag(std::size_t chunk, std::size_t stream) const {
    return chunk % depth * streams_.size() + stream;
  }

  void start(std::size_t chunk, io_direction direction) const {
    for (std::size_t s = 0; s < streams_.size(); ++s) {
      const file_stream& stream = streams_[s];
      const index_range bytes =
          stream.width
              .bytes_of(stream.covered.stored({chunk * chunk_size_, (chunk + 1) * chunk_size_}))
              .clipped_to({0, stream.file->bytes()});
      if (!bytes.empty() &&
          (direction == io_direction::read ? stream.is_read : stream.is_written)) {
        queue_->start(tag(chunk, s), *stream.file,
                      {direction, bytes.begin, buffer(chunk, s).first(bytes.size())});
      }
    }
  }

  void wait(std::size_t chunk) const {
    for (std::size_t s = 0; s < streams_.size(); ++s) {
      queue_->wait(tag(chunk, s));
    }
  }

  /// Waits for every transfer, and ignores their errors.
  void drain() const {
    for (std::size_t each = 0; each < depth * streams_.size(); ++each) {
      try {
        queue_->wait(each);
      } catch (const io_error&) {  // NOLINT(bugprone-empty-catch): the first failure is reported
      }
    }
  }

  std::vector<file_stream> streams_;
  std::size_t chunk_size_;
  std::size_t chunks_;
  io_buffer buffers_;
  std::unique_ptr<io_queue> queue_;
};

}  // namespace shardstep::detail
