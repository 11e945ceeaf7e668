#pragma once

// A checkpoint on its way to the disk. Each rank of the first replica writes its part into a draft
// folder. One rank then adds the manifest and renames the folder, which makes it a checkpoint.

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/io/detail/checkpoint_folder.hpp>
#include <shardstep/io/detail/part_writer.hpp>
#include <shardstep/io/detail/receipts.hpp>
#include <shardstep/io/detail/same_files.hpp>
#include <shardstep/system/background_thread.hpp>

namespace shardstep::detail {

/// Call `write` or `write_in_background`, and then `finish`.
class pending_checkpoint final : public background_save {
 public:
  /// Gives the draft of `path`, which is whole, its final name. It may run on any rank and thread.
  using publisher = std::function<void(const std::string& path, const manifest&)>;

  /// Collective. Makes the draft.
  pending_checkpoint(const checkpoint_access& state, const std::string& folder, manifest saved,
                     publisher publish)
      : saved_(std::move(saved)), publish_(std::move(publish)), part_(state.rank()) {
    name_ = state.from_first_rank([&] {
      return std::filesystem::path(draft_.emplace(folder, saved_.progress.steps).path())
          .filename()
          .string();
    });
    path_ = path_in(folder, name_);
    state.ranks.all_or_none([&] {
      if (part_ < saved_.parts) {
        require_shared(draft_path());
        writer_.emplace(state, saved_);
      }
    });
  }

  /// Other ranks may still be writing to the draft, and the last of them will complete it.
  ~pending_checkpoint() override {
    thread_.join();
    if (draft_ && is_in_background_ && !failure_) {
      draft_->leave_in_place();
    }
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_in_forked_child() const { return home_.is_away(); }

  /// Collective.
  void write(const checkpoint_access& state) {
    state.ranks.all_or_none([&] { write_own_part(); });
  }

  /// Collective. Starts the thread that does so.
  void write_in_background(const checkpoint_access& state) {
    state.ranks.all_or_none([&] {
      if (writer_) {
        reads_trained_arrays_ = true;
        thread_.start([this, room = state.snapshot_buffer()] { work_in_background(room); },
                      state.ranks.ranks().ranks_in_process());
      }
    });
    is_in_background_ = true;
  }

  /// Collective. Returns once the checkpoint is on the disk, or throws the first rank's failure.
  void finish(const checkpoint_access& state) {
    thread_.join();
    is_in_background_ = false;
    state.ranks.all_or_none([&] { failure_ ? std::rethrow_exception(failure_) : void(); });
    const bool is_done = std::ranges::max(from_each_rank(state, has_completed_ ? 1 : 0)) == 1;
    if (!is_done) {
      gather_files(state);
    }
    state.on_first_rank([&] {
      if (!is_done) {
        complete();
      }
      draft_.reset();
    });
  }

  void await_trained_arrays() override {
    if (!is_in_forked_child()) {
      std::unique_lock lock(mutex_);
      released_.wait(lock, [&] { return !reads_trained_arrays_; });
    }
  }
  void await_end() override {
    if (!is_in_forked_child()) {
      thread_.join();
    }
  }

 private:
  [[nodiscard]] std::string draft_path() const { return checkpoint_draft::draft_of(path_); }

  static void require_shared(const std::string& draft) {
    if (!is_present(draft)) {
      refresh_folders(draft);
    }
    if (!is_present(draft)) {
      fail_unshared(draft);
    }
  }

  void write_own_part() {
    if (writer_) {
      own_files_ = writer_->write(draft_path());
    }
  }

  void work_in_background(std::span<std::byte> snapshot) noexcept {
    try {
      if (writer_ && !snapshot.empty()) {
        writer_->take_snapshot(snapshot);
        release_trained_arrays();
      }
      write_own_part();
      release_trained_arrays();
      leave_receipt(draft_path(), part_, own_files_);
      if (claim_receipts(draft_path(), saved_)) {
        has_completed_ = true;
        complete();
      }
    } catch (...) {
      failure_ = std::current_exception();
      // The call that will throw this may be hours away, or never be made.
      print_line(concat(describe_current_exception(), ". The save of '", path_,
                        "' has failed in the background on rank ", part_, "."));
      release_trained_arrays();
    }
  }

  void release_trained_arrays() {
    const std::scoped_lock lock(mutex_);
    reads_trained_arrays_ = false;
    released_.notify_all();
  }

  /// Collective. Adds every rank's files to rank 0's manifest.
  void gather_files(const checkpoint_access& state) {
    const std::vector<std::size_t> arrays = saved_.arrays();
    own_files_.resize(arrays.size());
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      std::vector<std::uint64_t>& mine = own_files_[i].checksums;
      const std::vector<std::uint64_t> sizes = from_each_rank(state, own_files_[i].bytes);
      mine.resize(divide_up(std::ranges::max(sizes), saved_.checksum_bytes));
      std::vector<std::uint64_t> sums(sizes.size() * mine.size());
      state.ranks.communicate([&] {
        state.ranks.ranks().all_gather(as_bytes(std::span{mine}),
                                       as_writable_bytes(std::span{sums}));
      });
      for (std::size_t part = 0; part < saved_.parts && state.is_first_rank(); ++part) {
        const auto its = std::span{sums}.subspan(part * mine.size(),
                                                 divide_up(sizes[part], saved_.checksum_bytes));
        saved_.files[part_file_name(arrays[i], part)] = {sizes[part], {its.begin(), its.end()}};
      }
    }
  }

  void complete() const {
    const std::string draft = draft_path();
    if (const std::string file = first_incomplete_file(draft, saved_); !file.empty()) {
      fail_unshared(file);
    }
    const std::string text = format_manifest(saved_);
    if (text.size() > longest_json) {
      fail("the manifest of '", path_, "' would be ", format_bytes(text.size()),
           ", and the limit is ", format_bytes(longest_json),
           "; use less metadata, fewer tensors or shorter names");
    }
    remove_receipts(draft);
    file_writer file(path_in(draft, manifest_name), text.size());
    file.append(as_bytes(std::span{text}));
    file.finish();
    sync_folder(draft);
    publish_(path_, saved_);
  }

  home_process home_;
  manifest saved_;
  publisher publish_;
  std::size_t part_;
  std::string name_;
  std::string path_;
  /// Only rank 0 has the draft, and with it the folder's lock. Only the first replica has writers.
  std::optional<checkpoint_draft> draft_;
  std::optional<part_writer> writer_;
  bool is_in_background_ = false;

  // The thread sets these three, and they are read once it has ended.
  std::vector<stored_file> own_files_;
  bool has_completed_ = false;
  std::exception_ptr failure_;

  std::mutex mutex_;
  std::condition_variable released_;
  bool reads_trained_arrays_ = false;
  background_thread thread_;
};

}  // namespace shardstep::detail
