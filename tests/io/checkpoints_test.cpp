// What must hold whether ranks are threads or processes. Every process runs all of this file, so
// only ranks touch the files.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "hangs/ranks.hpp"
#include "io/calls.hpp"
#include "io/process_usage.hpp"
#include "offload/faulty_disk.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

namespace fs = std::filesystem;
using strings = std::vector<std::string>;

strings on_each(int ranks, const std::function<std::string(ss::communicator_ref)>& work) {
  return launch_ranks(ranks, std::chrono::seconds{120},
                      [&](ss::communicator_ref self, const auto&) { return work(self); });
}

/// What `script` returns on every rank, or else what each did.
std::string in_job(const job& run,
                   const std::function<std::string(trainer&, ss::communicator_ref)>& script) {
  const strings results = on_each(run.ranks, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    return script(self, ranks);
  });
  for (const std::string& result : results) {
    if (result != results[0]) {
      return "(the ranks differ in " + std::to_string(result.size()) + " letters)";
    }
  }
  return results[0];
}

std::string once(const std::function<std::string()>& work) {
  return on_each(1, [&](ss::communicator_ref /*ranks*/) { return work(); })[0];
}

void barrier(ss::communicator_ref ranks) { static_cast<void>(ss::gather_values(ranks, 0)); }

struct shared_folder {
  shared_folder()
      : path(once([] {
          std::string name = fs::temp_directory_path() / "shardstep-test-XXXXXX";
          return std::string{mkdtemp(name.data())};
        })) {}
  shared_folder(const shared_folder&) = delete;
  shared_folder& operator=(const shared_folder&) = delete;
  ~shared_folder() {
    once([&] { return std::to_string(fs::remove_all(path)); });
  }

  [[nodiscard]] std::string tree() const {
    return once([&] {
      std::string all;
      for (const std::string& name : tree_of(path)) {
        all += name + "\n";
      }
      return all;
    });
  }

  std::string path;
};

std::string train_and_save(const job& run, const std::string& folder, int iterations) {
  return in_job(run, [&](trainer& self, ss::communicator_ref /*ranks*/) {
    for (int i = 0; i < iterations; ++i) {
      self.iterate();
    }
    return save(*self.held, folder);
  });
}

TEST_CASE("saved on 4 ranks, every rule loads on 1, 3 and 5, at another stage and offload") {
  for (int r = 0; r < 4; ++r) {
    const shared_folder folder;
    job saver = job_at(r, 4, all_precisions.at(static_cast<std::size_t>(r % 3)));
    saver.how.rule = busy_rules.at(static_cast<std::size_t>(r));
    if (r == 3) {
      saver.how.options.offload =
          ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder.path);
    }
    const outcome expected = train(saver);
    const std::string path = train_and_save(saver, folder.path, 3);

    for (const int ranks : {1, 3, 5}) {
      job loader = saver;
      loader.ranks = ranks;
      loader.how.stage = (r + 1 + ranks / 2) % 4;
      loader.how.options.buckets.largest_resident_unit = ranks == 5 ? 1600 : 0;
      const bool on_disk = ranks != 5 && loader.how.stage > 0 && r != 3;
      loader.how.options.offload =
          ss::offload_options::to(on_disk ? ss::tier::disk : ss::tier::device,
                                  ss::zero_stage{loader.how.stage}, folder.path);
      CAPTURE(name_of(saver), name_of(loader), on_disk);
      CHECK(in_job(loader, [&](trainer& self, ss::communicator_ref communicator) {
              self.held = make_optimizer(loader.how, communicator);  // With no weights yet.
              load(*self.held, path);
              return state_difference(self.snapshot(), expected);
            }) == none);
    }
  }
}

TEST_CASE("saves in the background become checkpoints with no further call, or with the next") {
  const shared_folder folder;
  const job run = job_at(3, 3);
  in_job(run, [&](trainer& self, ss::communicator_ref /*ranks*/) {
    for (int i = 0; i < 3; ++i) {
      self.iterate();
      save_in_background(*self.held, folder.path);
    }
    return std::string{};
  });
  const outcome expected = train(run);
  CHECK(in_job(run, [&](trainer& self, ss::communicator_ref /*ranks*/) {
          load(*self.held, folder.path + "/checkpoint-000003-step-3");
          return state_difference(self.snapshot(), expected);
        }) == none);
  CHECK(folder.tree().find("checkpoint-000002") == std::string::npos);
}

TEST_CASE("17 steps, a new optimizer and 23 more have the bits, scale and rate of 40 steps") {
  job run = job_at(3, 2, ss::precision_id::mixed_fp16);
  run.micro_batches.assign(40, 1);
  run.how.options.loss_scale = ss::loss_scaling{.initial = 64, .window = 7};
  // The second overflow halves the scale only if the first is remembered.
  run.gradient = [plain = run](const site& at) {
    return at.iteration == 15 || at.iteration == 18 ? infinity : plain.gradient_at(at);
  };
  // Each rate comes from the one before.
  const auto iterate = [](trainer& self, int count) {
    for (int i = 0; i < count; ++i) {
      self->set_lr(self->lr() * 0.97);
      self.iterate();
    }
    return self.snapshot();
  };
  const outcome unbroken = train(run, [&](trainer& self) { return iterate(self, 40); });
  REQUIRE(unbroken.reports[15].skipped);
  REQUIRE(unbroken.reports[19].loss_scale == unbroken.reports[15].loss_scale / 2);

  // The second cut falls inside a window of clean steps.
  for (const int cut : {17, 23}) {
    const shared_folder folder;
    in_job(run, [&](trainer& self, ss::communicator_ref /*ranks*/) {
      iterate(self, cut);
      return save(*self.held, folder.path, 0, {{"iteration", std::to_string(cut)}});
    });
    const auto resume = [&](trainer& self, ss::communicator_ref /*ranks*/) {
      const int next = std::stoi(load(*self.held, latest_in(folder.path)).metadata.at("iteration"));
      self.go_to(next);
      const outcome resumed = iterate(self, 40 - next);
      for (auto i = static_cast<std::size_t>(cut); i < 40; ++i) {
        if (resumed.reports[i].loss_scale != unbroken.reports[i].loss_scale) {
          return "the scale differs at " + std::to_string(i);
        }
      }
      return state_difference(resumed, unbroken);
    };
    CHECK(in_job(run, resume) == none);
  }
}

TEST_CASE("a save in the middle of accumulation is refused, and loses no gradient") {
  const shared_folder folder;
  job run = short_job(GENERATE(1, 3), 2);
  run.how.options.max_micro_batches = 2;
  const outcome expected = train(run);
  CHECK_THAT(in_job(run,
                    [&](trainer& self, ss::communicator_ref /*ranks*/) {
                      self.backward();
                      const std::string error = error_of([&] { save(*self.held, folder.path); });
                      self.step();
                      return difference(self.finish(), expected) == none ? error : "it changed";
                    }),
             contains("usage_error") && contains("in the middle of a step"));
  CHECK(folder.tree().empty());
}

TEST_CASE("saving is collective: ranks that save alone or elsewhere publish nothing") {
  const shared_folder folder;
  const job run = short_job(GENERATE(0, 3), 2);
  const auto quarrel = [&](const std::function<void(trainer&)>& second_rank) {
    const strings errors = on_each(2, [&](ss::communicator_ref ranks) {
      trainer self(run, ranks);
      self.iterate();
      return error_of([&] {
        if (self.rank() == 0) {
          save(*self.held, folder.path + "/a");
        } else {
          second_rank(self);
        }
      });
    });
    for (const std::string& error : errors) {
      CHECK_THAT(error, contains("communication_error") && contains("saving is collective"));
    }
  };
  quarrel([](trainer& self) { self.iterate(); });
  quarrel([&](trainer& self) { save(*self.held, folder.path + "/b"); });
  quarrel([&](trainer& self) { save(*self.held, folder.path + "/a", 0, {{"rank", "1"}}); });
  CHECK(folder.tree().empty());
}

TEST_CASE("when one rank's disk is full or fails, the previous checkpoint is still the latest") {
  const shared_folder folder;
  const job run = short_job(2, 2);
  const outcome first = train(run, [](trainer& self) {
    self.iterate();
    return self.snapshot();
  });
  const std::string previous = train_and_save(run, folder.path, 1);
  const std::string before = folder.tree();

  // Thread ranks share the faults, and the first to meet one is the one that fails.
  const std::array<std::pair<disk_faults, std::string>, 4> faults{
      {{{.space = 9000}, "No space left"},
       {{.has_fallocate = false, .space = 9000}, "No space left"},
       {{.failing_transfer = 1}, "Input/output error"},
       {{.failing_transfer = 3}, "Input/output error"}}};
  for (const auto& fault : faults) {
    CHECK_THAT(in_job(run,
                      [&](trainer& self, ss::communicator_ref ranks) {
                        self.finish();
                        if (self.rank() == 1) {
                          faulty_disk::set(fault.first);
                        }
                        barrier(ranks);
                        const std::string error =
                            error_of([&] { save(*self.held, folder.path, 1); });
                        faulty_disk::set({});
                        barrier(ranks);
                        const auto latest = load_latest(*self.held, folder.path);
                        const bool intact = latest && latest->path == previous &&
                                            state_difference(self.snapshot(), first) == none;
                        return intact ? error : "the previous checkpoint is gone";
                      }),
               contains(fault.second) && contains(".safetensors") && contains("(on rank "));
    CHECK(folder.tree() == before);
  }
}

TEST_CASE("a file that is cut short, altered, missing or foreign is named, and nothing is loaded") {
  const job saver = short_job(3, 3);
  const job loader = short_job(1, 2);
  const outcome untouched = train(loader);
  using damage = std::function<void(const std::string& file, const std::string& its_older_twin)>;
  const auto flip = [](double where) -> damage {
    return [where](const std::string& file, const std::string& /*twin*/) {
      std::string bytes = contents_of(file);
      bytes[static_cast<std::size_t>(where * static_cast<double>(bytes.size() - 1))] ^= 1;
      write_file(file, bytes);
    };
  };
  const std::vector<damage> damages{
      [](const auto& file, const auto&) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const auto& file, const auto&) { fs::resize_file(file, 0); },
      [](const auto& file, const auto&) { fs::remove(file); },
      [](const auto& file, const auto& twin) { write_file(file, contents_of(twin)); },
      flip(0.01),
      flip(0.5),
      flip(1.0)};

  const shared_folder folder;
  const std::string older = train_and_save(saver, folder.path, 1);
  const std::string newer = train_and_save(saver, folder.path, 2);
  for (const std::string name : {"/weights-00000.safetensors", "/state1-00002.safetensors"}) {
    const std::string file = newer + name;
    const std::string sound = once([&] { return contents_of(file); });
    for (std::size_t kind = 0; kind < damages.size(); ++kind) {
      CAPTURE(name, kind);
      once([&] {
        write_file(file, sound);
        damages[kind](file, older + name);
        return "";
      });
      CHECK_THAT(in_job(loader,
                        [&](trainer& self, ss::communicator_ref /*ranks*/) {
                          self.iterate();
                          self.backward();
                          const std::string error = error_of([&] { load(*self.held, newer); });
                          self.step();
                          return difference(self.snapshot(), untouched) == none ? error
                                                                                : "it changed";
                        }),
                 contains("cannot use '" + file + "'"));
    }
    CHECK_THAT(in_job(loader,
                      [&](trainer& self, ss::communicator_ref /*ranks*/) {
                        const loaded found =
                            load_latest(*self.held, folder.path).value_or(loaded{});
                        return self->step_count() == 1 ? found.warnings.at(0) : "not step 1";
                      }),
               contains(file) && contains("Falling back to '" + older + "'"));
    once([&] {
      write_file(file, sound);
      return "";
    });
  }
}

TEST_CASE("200 saves leave memory, descriptors, threads and cached pages flat") {
  const shared_folder folder;
  job run = short_job(3, 2);
  run.how.rule = ss::lion{};
  run.how.layout.add_unit("large", {{.name = "large", .shape = {100'000}}});
  const strings growths = on_each(2, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    const auto usage_after = [&](int saves) {
      for (int i = 0; i < saves; ++i) {
        save(*self.held, folder.path, 2);
      }
      std::array<long, 4> usage{};
      for (int turn = 0; turn < 2; ++turn) {  // Measuring opens files too.
        if (turn == ranks.rank()) {
          usage = {process_status("VmRSS:"), open_descriptors(), process_status("Threads:"),
                   cached_pages(folder.path)};
        }
        barrier(ranks);
      }
      return usage;
    };
    const auto early = usage_after(10);
    const auto late = usage_after(190);
    std::ostringstream growth;
    growth << late[0] - early[0] << ' ' << late[1] - early[1] << ' ' << late[2] - early[2] << ' '
           << late[3];
    return growth.str();
  });
  if (!memory_is_measurable || is_in_memory(folder.path)) {
    WARN("skipped: resident memory under a sanitizer, and cached pages on tmpfs");
  }
  for (const std::string& growth : growths) {
    CAPTURE(growth);
    std::array<long, 4> more{};
    REQUIRE(std::istringstream(growth) >> more[0] >> more[1] >> more[2] >> more[3]);
    CHECK((more[0] < 1024 || !memory_is_measurable));
    CHECK(more[1] == 0);
    CHECK(more[2] == 0);
    CHECK((more[3] == 0 || is_in_memory(folder.path)));
  }
}

TEST_CASE("400 MiB are saved, loaded and exported within 64 MiB, and leave no cached pages") {
  if (!memory_is_measurable || !reset_peak_memory()) {
    WARN("skipped: peak memory, which cannot be measured here");
    return;
  }
  constexpr std::size_t size = 25 << 20;
  const shared_folder folder;
  setup how{.rule = ss::lion{}, .stage = 3};
  how.options.max_gathered_units = how.options.max_open_gradients = 1;
  how.options.prefetch_bytes = 0;
  for (const std::string name : {"a", "b", "c", "trained"}) {
    how.layout.add_unit(name, {{.name = name, .shape = {size}, .frozen = name != "trained"}});
  }
  const auto holds_initial_weights = [&](optimizer& held) {
    float value = 0;
    bool same = true;
    for (std::size_t i = 0; i < 4 * size; i += size / 16 - 1) {
      const ss::tensor_id tensor{i / size};
      held.read(tensor, i % size, std::span{&value, 1});
      same = same && value == initial_weight(tensor, i % size);
    }
    return same;
  };
  const strings peaks = on_each(2, [&](ss::communicator_ref ranks) {
    const auto held = make_optimizer(how, ranks);
    held->initialize(fill_initial);
    barrier(ranks);
    reset_peak_memory();
    const long before = process_status("VmRSS:");
    barrier(ranks);

    const std::string checkpoint = save(*held, folder.path);
    export_weights(*held, folder.path + "/model.safetensors");
    const filler nothing = [](auto&&...) {};
    held->initialize(nothing);
    load(*held, checkpoint);
    const bool loads = holds_initial_weights(*held);
    held->initialize(nothing);
    load_weights(*held, folder.path);
    const bool imports = holds_initial_weights(*held);
    return loads && imports ? std::to_string(process_status("VmHWM:") - before) : "wrong values";
  });
  for (const std::string& kib : peaks) {
    CAPTURE(kib);
    CHECK(std::stol(kib) <= 64L * 1024);
  }
  CHECK((is_in_memory(folder.path) ||
         once([&] { return std::to_string(cached_pages(folder.path)); }) == "0"));
}

}  // namespace
}  // namespace test
