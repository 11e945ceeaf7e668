// A folder of checkpoints: order, keeping the last few, and what is not ours.

#include <array>
#include <filesystem>
#include <string>

#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include "io/alone.hpp"
#include "offload/faulty_disk.hpp"
#include "support/standard_error.hpp"

namespace test {
namespace {

namespace fs = std::filesystem;

TEST_CASE("the latest checkpoint is the last one saved, even after going back") {
  alone here;
  const std::string saves = here.at("new/below");
  CHECK_FALSE(load_latest(*here, saves));
  const std::string start = save(*here, saves + "/");
  here.self.finish();
  const std::string end = save(*here, saves);
  load(*here, start);
  const std::string again = save(*here, here.at("./new//below"));

  CHECK(again == saves + "/checkpoint-000003-step-0");
  CHECK(checkpoints_in(saves) == names{again, end, start});
  write_file(saves + "/manifest.json", "the caller's own");
  CHECK(load_latest(*here, saves).value_or(loaded{}).path == again);
  fs::remove(saves + "/manifest.json");
  CHECK_THAT(
      refusal<ss::io_error>([&] { load_latest(*here, saves + "/checkpoint-000009-step-9"); }),
      contains("No such file"));
  CHECK(load_latest(*here, end).value_or(loaded{}).step == 2);
  CHECK_THAT(refusal([&] { load(*here, saves); }), contains("use load_latest_checkpoint"));
  CHECK_THAT(refusal<ss::io_error>([&] { load(*here, end + "/weights-00000.safetensors"); }),
             contains("load_weights reads a file"));
}

TEST_CASE("keeping the last few counts only complete checkpoints") {
  const alone here;
  const std::string oldest = save(*here, here.folder);
  const std::string good = save(*here, here.folder);
  const std::string cut_short = save(*here, here.folder);
  fs::resize_file(cut_short + "/state0-00000.safetensors", 10);
  const std::string garbled = save(*here, here.folder);
  write_file(garbled + "/manifest.json", "{}");

  const std::string next = save(*here, here.folder, 2);
  CHECK(checkpoints_in(here.folder) == names{next, garbled, cut_short, good});
  CHECK_FALSE(fs::exists(oldest));
  const std::string last = save(*here, here.folder, 2);
  CHECK(checkpoints_in(here.folder) == names{last, next});
  CHECK(tree_of(here.folder).size() == 10);
}

TEST_CASE("a checkpoint that a resume passed over does not count as one to keep") {
  const alone here;
  const std::string good = save(*here, here.folder);
  const std::string damaged = save(*here, here.folder);
  std::string bytes = contents_of(damaged + "/weights-00000.safetensors");
  bytes.back() = static_cast<char>(~bytes.back());
  write_file(damaged + "/weights-00000.safetensors", bytes);

  CHECK(load_latest(*here, here.folder).value_or(loaded{}).path == good);
  const std::string next = save(*here, here.folder, 2);
  CHECK(checkpoints_in(here.folder) == names{next, damaged, good});
}

TEST_CASE("a broken link is not taken for a folder or a file that is not there") {
  const alone here;
  fs::create_symlink(here.at("unmounted"), here.at("disk"));
  fs::create_symlink(here.at("unmounted"), here.at("model.safetensors"));
  for (const std::string& error :
       {refusal<ss::io_error>([&] { load_latest(*here, here.at("disk")); }),
        refusal<ss::io_error>([&] { load_latest(*here, here.at("disk/run")); }),
        refusal<ss::io_error>([&] { load_weights(*here, here.folder); })}) {
    CHECK_THAT(error, contains("cannot follow the link"));
  }
}

TEST_CASE("nothing is removed that this training did not write") {
  const alone here(job_with({{.name = "x"}, {.name = "y"}}));
  const alone other_model(job_with({{.name = "x"}, {.name = "y", .frozen = true}}));
  const std::string annotated = save(*here, here.folder);
  const std::string foreign = save(*other_model, here.folder);
  const std::string future = save(*here, here.folder);
  forge_manifest(future, R"("version": 3)", R"("version": 4)");
  const std::string elsewhere = save(*here, other_model.folder);
  fs::create_directory_symlink(elsewhere, here.at("checkpoint-000004-step-0"));
  fs::create_directory(here.at("checkpoint-000005-step-0.partial"));
  fs::copy(annotated, here.at("checkpoint-best"));
  const names theirs{annotated + "/notes.txt", annotated + "/model.safetensors",
                     annotated + "/weights-0.safetensors", here.at("checkpoint-000001-step-7"),
                     here.at("checkpoint-000005-step-0.partial/notes.txt")};
  for (const std::string& file : theirs) {
    write_file(file, "mine");
  }

  const std::string latest = save(*here, here.folder, 1);
  CHECK(checkpoints_in(here.folder) ==
        names{latest, here.at("checkpoint-000004-step-0"), future, foreign});
  CHECK(tree_of(annotated).size() == 3);
  for (const std::string& file : theirs) {
    CHECK(contents_of(file) == "mine");
  }
  for (const std::string& whole : {elsewhere, here.at("checkpoint-best")}) {
    CHECK(load(*here, whole).path == whole);
  }
}

TEST_CASE("two runs in one folder keep their own checkpoints, and are told of each other") {
  const alone first;
  const alone second;
  const std::string& folder = first.folder;
  const std::string only = save(*first, folder, 2);
  std::string told = standard_error_of([&] { save(*second, folder, 2); });
  CHECK_THAT(told, contains("is shared with another run, which saved '" + only + "'"));
  save(*second, folder, 2);
  const std::string third = save(*second, folder, 2);

  const alone resumed;
  const loaded found = load_latest(*resumed, folder).value_or(loaded{});
  REQUIRE(found.warnings.size() == 1);
  CHECK_THAT(found.warnings[0],
             contains("shared with another run") && contains(only) && contains(third));
  std::string fourth;
  told = standard_error_of([&] { fourth = save(*resumed, folder, 2); });
  CHECK(told.empty());
  CHECK(checkpoints_in(folder) == names{fourth, third, only});
}

TEST_CASE("a read error is not taken for damage, since a network gives it for sound files") {
  const alone here;
  save(*here, here.folder);
  save(*here, here.folder);
  const faulty_disk disk({.failing_transfer = 1});
  CHECK_THAT(error_of([&] { load_latest(*here, here.folder); }),
             contains("cannot read") && contains("Input/output error"));
  CHECK(load_latest(*here, here.folder).value_or(loaded{}).path == latest_in(here.folder));
}

TEST_CASE("resuming never starts afresh, or falls back, over anything but damage") {
  alone here;
  const std::string older = save(*here, here.folder);
  const std::string newer = save(*here, here.folder);
  const auto resume = [&] { load_latest(*here, here.folder); };

  forge_manifest(newer, R"("version": 3)", R"("version": 4)");
  CHECK_THAT(refusal<ss::io_error>(resume),
             contains("format version 4") && contains("newer shardstep"));
  const auto usual_size = fs::file_size(newer + "/manifest.json");
  fs::resize_file(newer + "/manifest.json", 40 << 20);
  CHECK_THAT(refusal<ss::io_error>(resume), contains("newer shardstep"));
  fs::resize_file(newer + "/manifest.json", usual_size);
  forge_manifest(newer, R"("version": 4)", R"("version": 3)");
  forge_manifest(newer, "adamw", "lion");
  CHECK_THAT(refusal(resume), contains("the rule is lion"));

  fs::remove(newer + "/manifest.json");
  fs::remove(older + "/weights-00000.safetensors");
  CHECK_THAT(refusal<ss::damaged_file_error>(resume),
             contains("every checkpoint") && contains(newer));
  CHECK_THAT(refusal<ss::damaged_file_error>([&] { load_latest(*here, newer); }),
             contains("manifest.json"));
}

TEST_CASE("a folder in which another job is saving is left to it") {
  alone here;
  fs::create_directory(here.at("checkpoint-000001-step-0.partial"));
  // A job on another host of NFS shows only in the lock file, and one of the first releases only in
  // the lock on the folder.
  const int other_job = GENERATE(true, false)
                            ? open(here.at(".shardstep-lock").c_str(), O_RDWR | O_CREAT, 0600)
                            : open(here.folder.c_str(), O_RDONLY, 0);
  const names before = tree_of(here.folder);
  REQUIRE(flock(other_job, LOCK_EX) == 0);
  CHECK_THAT(refusal([&] { save(*here, here.folder); }), contains("another job is saving"));
  CHECK(tree_of(here.folder) == before);
  close(other_job);
  CHECK(save(*here, here.folder) == here.at("checkpoint-000002-step-0"));
  CHECK(tree_of(here.folder).size() == 5);
}

TEST_CASE("a save that cannot be made says why, and leaves nothing") {
  alone here;
  write_file(here.at("file"), "");
  CHECK_THAT(refusal([&] { save(*here, ""); }), contains("the path is empty"));
  CHECK_THAT(refusal<ss::io_error>([&] { save(*here, here.at("file")); }),
             contains("Not a directory"));
  CHECK_THAT(refusal([&] { save(*here, here.folder, 0, {{"seed", "\xff"}}); }),
             contains("'seed' is not UTF-8"));
  CHECK_THAT(refusal([&] { save(*here, here.folder, 0, {{"long", std::string(33 << 20, 'x')}}); }),
             contains("use less metadata"));
  CHECK_THAT(refusal([&] { save(*make_optimizer(short_job(0, 1).how, here.rank), here.folder); }),
             contains("before the weights have values"));

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string past_the_limit = refusal<ss::io_error>([&] { save(*here, here.folder); });
  setrlimit(RLIMIT_FSIZE, &usual);
  CHECK_THAT(past_the_limit, contains("ulimit -f"));
  CHECK(tree_of(here.folder) == names{"file"});
}

TEST_CASE("ranks that do not see the same folder are told so") {
  const std::array<scratch_folder, 2> machines;
  const fs::path start = fs::current_path();
  const names errors = on_ranks(2, [&](ss::communicator_ref ranks) -> std::string {
    trainer self(short_job(3, 2), ranks);
    // With a working directory for each thread, one relative path names two folders.
    if (ss::gather_values(ranks, unshare(CLONE_FS)) != std::vector{0, 0}) {
      return "";
    }
    fs::current_path(machines.at(static_cast<std::size_t>(ranks.rank())).path());
    const std::string error = error_of([&] { save(*self.held, "saves"); });
    save(*self.held, machines[0].path() + "/saves");
    return error + '\n' + error_of([&] { load_latest(*self.held, "saves"); });
  });
  fs::current_path(start);
  if (errors[0].empty()) {
    WARN("skipped: a folder that ranks do not share, since threads cannot differ in that here");
    return;
  }
  CHECK_THAT(errors[0],
             contains(".partial'; keep checkpoints on a file system that every rank sees") &&
                 contains("'saves'; keep checkpoints"));
  CHECK(errors[1] == errors[0]);
  CHECK(tree_of(machines[0].path()).size() == 9);
}

}  // namespace
}  // namespace test
