// export_weights and load_weights. interchange.py holds them against the safetensors package.

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include "io/alone.hpp"
#include "offload/faulty_disk.hpp"
#include "support/floats.hpp"
#include "support/standard_error.hpp"

namespace test {
namespace {

TEST_CASE("exported weights are the masters, rounded once, on any ranks") {
  const ss::precision_id type = GENERATE(from_range(all_precisions));
  const scratch_folder folder;
  const std::string file = folder.path() + "/new/model.safetensors";
  const outcome trained = train(job_at(GENERATE(0, 3), 3), [&](trainer& self) {
    self.finish();
    export_weights(*self.held, file, type);
    return self.snapshot();
  });
  const std::size_t bytes = small_model().parameters() * (type == ss::precision_id::fp32 ? 4 : 2);
  CHECK((contents_of(file).size() - bytes) % 64 == 0);
  CHECK(tree_of(folder.path()) == names{"new", "new/model.safetensors"});

  const outcome imported = train(job_at(2, 2), [&](trainer& self) {
    load_weights(*self.held, folder.path() + "/new");
    return self.snapshot();
  });
  CHECK(difference(imported.weights, rounded(type, trained.weights)) == none);
  CHECK(difference(imported.working, imported.weights) == none);
}

TEST_CASE("weights load alone from a checkpoint of another rule, under other names") {
  alone saver(job_with({{.name = "w", .shape = {900}}, {.name = "head", .shape = {4}}}));
  const tensors trained = saver.self.finish().weights;
  const std::string path = save(*saver, saver.folder);
  std::filesystem::remove(path + "/state0-00000.safetensors");

  job run = job_with(
      {{.name = "base.w", .shape = {900}, .frozen = true}, {.name = "lora", .shape = {8}}});
  run.how.rule = ss::lion{};
  alone loader(run);
  outcome expected = loader.self.finish();
  const renamer strip = [](const std::string& name) { return name.substr(name.find('.') + 1); };
  CHECK_THAT(refusal([&] { load_weights(*loader, path, strip); }),
             contains("'lora' is only here") && contains("allow_missing"));
  CHECK_THAT(refusal([&] { load_weights(*loader, path, {}, true); }),
             contains("'base.w' is only here") && contains("'w' is only there"));
  CHECK(difference(loader.self.snapshot(), expected) == none);

  CHECK_THAT(
      refusal([&] { load_weights(*make_optimizer(run.how, loader.rank), path, strip, true); }),
      contains("call initialize first"));

  const matched report = load_weights(*loader, path, strip, true);
  CHECK(report.missing == names{"lora"});
  CHECK(report.unused == names{"head"});
  expected.weights[0] = expected.working[0] = trained[0];
  CHECK(difference(loader.self.snapshot(), expected) == none);
}

TEST_CASE("a folder with two sets of weights loads the usual one, with a warning") {
  const alone here;
  export_weights(*here, here.at("model.safetensors"));
  const auto told = [&](const std::string& path) {
    return standard_error_of([&] { load_weights(*here, path); });
  };
  CHECK(told(here.folder).empty());
  write_file(here.at("model.safetensors.index.json"), "never read");
  CHECK_THAT(
      told(here.folder),
      contains("has both model.safetensors and model.safetensors.index.json; loaded the first"));
  CHECK(told(here.at("model.safetensors")).empty());
  const std::string checkpoint = save(*here, here.folder);
  write_file(checkpoint + "/model.safetensors", "never read");
  CHECK_THAT(told(checkpoint), contains("has both manifest.json and model.safetensors"));
}

TEST_CASE("each rank reads only its share of a model") {
  const scratch_folder folder;
  const job run =
      job_with({{.name = "a", .shape = {1 << 20}}, {.name = "b", .shape = {3 << 20}}}, 4);
  const auto bytes_read = [] {
    std::string key;
    long bytes = -1;
    std::ifstream("/proc/self/io") >> key >> bytes;
    return bytes;
  };
  if (bytes_read() < 0) {
    WARN("skipped: counting the bytes read, which this kernel does not");
    return;
  }
  const auto in_all = [&](const std::function<void(savable&)>& work) {
    const long before = bytes_read();
    train(run, [&](trainer& self) {
      work(*self.held);
      return outcome{};
    });
    return static_cast<double>(bytes_read() - before) / (16 << 20);
  };
  in_all([&](savable& self) {
    export_weights(self, folder.path() + "/model.safetensors");
    save(self, folder.path());
  });
  CHECK_THAT(in_all([&](savable& self) { load_weights(self, folder.path()); }), WithinAbs(1, 0.05));
  // Three arrays, each verified and then read.
  CHECK_THAT(in_all([&](savable& self) { load_latest(self, folder.path()); }), WithinAbs(6, 0.1));
}

TEST_CASE("an export that fails leaves the older file") {
  alone here(job_at(3, 1));
  const std::string file = here.at("model.safetensors");
  write_file(file, "older");
  write_file(file + ".shardstep-partial", std::string(100'000, 'k'));

  here.self->write(here.self.tensor("out"), 7, std::vector{70000.0F});
  CHECK_THAT(refusal([&] { export_weights(*here, file, ss::precision_id::mixed_fp16); }),
             contains("'out' holds 70000, which is too large for fp16"));
  for (const char* name : {"same", "__metadata__", "\xff"}) {
    CHECK_THAT(refusal([&] { export_weights(*here, file, {}, [&](const auto&) { return name; }); }),
               contains("taken or not UTF-8"));
  }
  CHECK_THAT(refusal([&] { export_weights(*here, here.folder); }), contains("not a file"));
  {
    const faulty_disk disk({.failing_transfer = 1});
    CHECK_THAT(refusal<ss::io_error>([&] { export_weights(*here, file); }),
               contains("Input/output error"));
  }
  CHECK(contents_of(file) == "older");
  CHECK(tree_of(here.folder) == names{"model.safetensors"});

  write_file(file + ".shardstep-partial", std::string(100'000, 'k'));
  export_weights(*here, file);
  CHECK(load_weights(*here, file).unused.empty());
  CHECK(tree_of(here.folder) == names{"model.safetensors"});
}

}  // namespace
}  // namespace test
