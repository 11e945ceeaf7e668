// The lean precisions through ZeRO, offload and checkpoints.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "io/alone.hpp"
#include "storage/stored.hpp"

namespace test {
namespace {

/// Every rank has the same gradients, so that the result cannot depend on their number.
job lean_job(ss::precision_id precision, int stage, int ranks, std::size_t rule = 0) {
  job run = job_at(stage, ranks, precision);
  run.how.rule = busy_rules.at(rule);
  run.how.options.rounding_seed = 77;
  run.gradient = [plain = run](site at) {
    at.rank = 0;
    return plain.gradient_at(at);
  };
  return run;
}

job on_disk(job run, const std::string& folder) {
  run.how.options.offload =
      ss::offload_options::to(ss::tier::disk, ss::zero_stage{run.how.stage}, folder);
  return run;
}

/// How `actual` differs from plain steps on each whole tensor.
std::string difference_from_steps(const outcome& actual, const job& run) {
  const auto kind = static_cast<storages>(static_cast<int>(run.how.precision) - 2);
  outcome expected = actual;
  for (const ss::tensor_id id : run.how.layout.tensors()) {
    const ss::tensor_spec& spec = run.how.layout.tensor(id);
    const std::size_t t = ss::index_of(id);
    floats values(spec.size());
    fill_initial(id, 0, values);
    if (spec.frozen) {
      expected.weights[t] = expected.working[t] = rounded(run.how.precision, tensors{values})[0];
      continue;
    }
    ss::any_rule rule = run.how.rule;
    std::visit(
        [&](auto& typed) {
          typed.lr *= spec.lr_factor;
          typed.weight_decay *= spec.decay_factor;
        },
        rule);
    stored tensor(kind, rule, values);
    for (site at{.tensor = id}; at.iteration < std::ssize(run.micro_batches); ++at.iteration) {
      for (at.index = 0; at.index < values.size(); ++at.index) {
        values[at.index] = run.gradient_at(at);
      }
      tensor.set_gradient(values);
      tensor.step({.step = at.iteration + 1,
                   .seed = run.how.options.rounding_seed,
                   .tensor_id = spec.rounding_id()});
    }
    expected.weights[t] = tensor.weights();
    expected.working[t] = tensor.working();
    for (std::size_t k = 0; k < tensor.state_count(); ++k) {
      expected.states.at(k)[t] = tensor.state(k);
    }
  }
  return difference(actual, expected);
}

outcome finish_as_planned(const job& run) {
  return train(run, [&](trainer& self) {
    if (self->memory() != ss::plan_memory(run.how.layout, shape_of(run))) {
      throw std::logic_error("the optimizer does not hold what the plan says");
    }
    return self.finish();
  });
}

std::string saved_after(int iterations, const job& run, const std::string& folder) {
  train(run, [&](trainer& self) {
    for (int i = 0; i < iterations; ++i) {
      self.iterate();
    }
    save(*self.held, folder);
    return outcome{};
  });
  return latest_in(folder);
}

TEST_CASE("every rule, stage and world size has the bits of plain steps, and holds its plan") {
  const scratch_folder folder;
  for (const ss::precision_id precision : lean_precisions) {
    for (int choice = 0; choice < 16; ++choice) {
      job run =
          lean_job(precision, choice % 4,
                   std::array{1, 2, 3, 5}.at(static_cast<std::size_t>((choice + choice / 4) % 4)),
                   static_cast<std::size_t>(choice / 4));
      run.how.options.max_micro_batches = choice % 3 == 0 ? 2 : 1;
      run.how.options.buckets = {.largest_resident_unit = choice % 5 == 2 ? 1600U : 0U,
                                 .update_wave = 1};
      run = choice % 4 > 0 && choice % 3 != 2 ? on_disk(run, folder.path()) : run;
      CAPTURE(name_of(run), choice);
      CHECK(difference_from_steps(finish_as_planned(run), run) == none);
    }
  }
}

TEST_CASE("files of more chunks than the ring holds have the bits of plain steps") {
  const scratch_folder folder;
  for (const ss::precision_id precision : lean_precisions) {
    job run = on_disk(lean_job(precision, 3, 1), folder.path());
    run.micro_batches = {1, 1};
    const int size = precision == ss::precision_id::compact ? 1'100'001 : 170'001;
    run.how.layout.add_unit("large", {{.name = "large", .shape = {size}}});
    CAPTURE(name_of(run));
    CHECK(difference_from_steps(finish_as_planned(run), run) == none);
  }
}

TEST_CASE("split has the master weights and states of mixed bf16") {
  const outcome mixed = train(lean_job(ss::precision_id::mixed_bf16, 2, 2));
  const outcome split = train(lean_job(ss::precision_id::split, 3, 2));
  CHECK(difference(split.weights, mixed.weights) == none);
  CHECK(difference(split.states[1], mixed.states[1]) == none);
}

TEST_CASE("written weights replace the remainders too, in any range") {
  for (const ss::precision_id precision : lean_precisions) {
    const job run = lean_job(precision, 1, 3);
    const outcome before = train(run);
    const outcome after = train(run, [](trainer& self) {
      self.finish();
      self->write(self.tensor("wte"), 501, floats(600, 0.375F));
      return self.snapshot();
    });
    tensors expected = before.weights;
    std::fill_n(expected[0].begin() + 501, 600, 0.375F);
    CHECK(difference(after.weights, expected) == none);
    CHECK(after.working[0][1100] == 0.375F);
  }
}

TEST_CASE("ranks with different storages are refused") {
  for (const ss::precision_id other : lean_precisions) {
    const auto errors = on_ranks(2, [&](ss::communicator_ref ranks) {
      const job run = lean_job(ranks.rank() == 0 ? ss::precision_id::mixed_bf16 : other, 3, 2);
      return error_of([&] { make_optimizer(run.how, ranks); });
    });
    CHECK_THAT(errors[0], contains("more bytes for each weight"));
  }
}

TEST_CASE("betas that moment blocks cannot take are refused before the first step") {
  job run = lean_job(ss::precision_id::compact, 3, 1);
  run.how.rule = ss::adam{.beta1 = 0.99, .beta2 = 0.9};
  CHECK_THAT(refusal([&] { const alone here(run); }), contains("at least beta1 squared"));
}

TEST_CASE("a run goes on from a checkpoint with the same bits, on other ranks, stages and seeds") {
  for (const ss::precision_id precision : lean_precisions) {
    for (const std::size_t rule : {0U, 2U}) {
      const scratch_folder folder;
      const job saver = rule == 0 ? lean_job(precision, 1, 4, rule)
                                  : on_disk(lean_job(precision, 3, 2, rule), folder.path());
      const outcome expected = train(saver);
      const std::string path = saved_after(2, saver, folder.path());
      for (job loader : {lean_job(precision, 0, 2, rule),
                         on_disk(lean_job(precision, 3, 3, rule), folder.path())}) {
        CAPTURE(name_of(saver), name_of(loader));
        loader.how.options.rounding_seed = 1;
        const outcome resumed = train(loader, [&](trainer& self) {
          const names warnings = load(*self.held, path).warnings;
          if (warnings.size() != 1 || warnings[0].find("rounding_seed") == std::string::npos) {
            throw std::logic_error("expected one warning, about the seed");
          }
          self.go_to(2);
          return self.finish();
        });
        CHECK(state_difference(resumed, expected) == none);
      }
    }
  }
}

TEST_CASE("a checkpoint takes the bytes that are stored, and old ones leave nothing behind") {
  constexpr std::size_t size = 100'000;
  const std::array expected{12 * size, 6 * size, 21 * size / 4};
  for (std::size_t k = 0; k < expected.size(); ++k) {
    job run = job_with({{.name = "w", .shape = {size}}});
    run.how.precision = lean_precisions.at(k);
    const alone here(run);
    save(*here, here.folder, 1);
    save(*here, here.folder, 1);
    std::size_t bytes = 0;
    for (const auto& file : std::filesystem::recursive_directory_iterator(here.folder)) {
      bytes += file.is_regular_file() ? file.file_size() : 0;
    }
    CHECK(bytes > expected.at(k));
    CHECK(bytes < expected.at(k) + 2000);
  }
}

TEST_CASE("lean checkpoints load into fp32 exactly, and fp32 into them with a warning") {
  const auto largest_error = [](const tensors& actual, const tensors& exact) {
    double largest = 0;
    for (std::size_t t = 0; t < exact.size(); ++t) {
      for (std::size_t i = 0; i < exact[t].size(); ++i) {
        largest = std::max(
            largest, std::fabs(actual[t][i] - exact[t][i]) / (std::fabs(exact[t][i]) + 1e-30));
      }
    }
    return largest;
  };
  const job wide = lean_job(ss::precision_id::mixed_bf16, 2, 3);
  const outcome exact = train(wide);
  for (const ss::precision_id precision :
       {ss::precision_id::pure_bf16, ss::precision_id::compact}) {
    const job lean = lean_job(precision, 3, 2);
    CAPTURE(name_of(lean));
    const alone widening(lean_job(ss::precision_id::fp32, 1, 1));
    const names told = load(*widening, saved_after(3, lean, widening.folder)).warnings;
    REQUIRE(told.size() == 1);
    CHECK_THAT(told[0], contains("precision = bf16") && !contains("rounding"));
    outcome expected = train(lean);
    expected.working = expected.weights;
    CHECK(state_difference(widening.self.snapshot(), expected) == none);

    const alone narrowing(lean_job(precision, 1, 1));
    const loaded report = load(*narrowing, saved_after(3, wide, narrowing.folder));
    REQUIRE(report.warnings.size() == 2);
    CHECK_THAT(report.warnings[0], contains("has its weights in fp32; rounding them to"));
    const outcome narrowed = narrowing.self.snapshot();
    const bool compact = precision == ss::precision_id::compact;
    CHECK(largest_error(narrowed.weights, exact.weights) <= (compact ? 0x1p-16 : 0x1p-8));
    CHECK(largest_error(narrowed.states[1], exact.states[1]) <= (compact ? 0x1p-4 : 0x1p-8));
    // No momentum is above 2 roots of its variance here, and a block has 254 steps.
    for (std::size_t i = 0; i < exact.states[0][0].size(); ++i) {
      REQUIRE(std::fabs(narrowed.states[0][0][i] - exact.states[0][0][i]) <=
              std::sqrt(exact.states[1][0][i]) * 2.2 / 254);
    }
  }
}

TEST_CASE("a manifest that cuts moment blocks, or misnames the states' type, is refused") {
  alone here(lean_job(ss::precision_id::compact, 3, 1));
  const std::string path = save(*here, here.folder);
  const auto refused = [&](const char* old_text, const char* new_text) {
    forge_manifest(path, old_text, new_text);
    const std::string message = refusal<ss::damaged_file_error>([&] { load(*here, path); });
    forge_manifest(path, new_text, old_text);
    return message;
  };
  CHECK_THAT(refused(R"("offset":1024)", R"("offset":1025)"), contains("not whole moment blocks"));
  CHECK_THAT(refused(R"("moment_block")", R"("bf16")"), contains("it lists 2 files"));
}

/// It made tests/fixtures/checkpoint_v2, which is never to be made again.
job second_fixture_job(int ranks) {
  job run = lean_job(ss::precision_id::compact, 3, ranks);
  run.how.layout = {};
  run.how.layout.add_unit("all", {{.name = "weight", .shape = {20, 31}},
                                  {.name = "base", .shape = {7}, .frozen = true},
                                  {.name = "scalar"}});
  return run;
}

TEST_CASE("a checkpoint of format version 2 loads to the bit, and trains on") {
  alone here(second_fixture_job(1));
  CHECK(load(*here, FIXTURES "/checkpoint_v2").step == 2);
  const std::string whole = save(*here, here.folder);
  const std::string in_two = on_ranks(2, [&](ss::communicator_ref ranks) {
    const trainer self(second_fixture_job(2), ranks);
    load(*self.held, whole);
    return save(*self.held, here.folder);
  })[0];
  for (const std::string part :
       {"weights-00000", "weights-00001", "moments-00000", "moments-00001"}) {
    const std::string file = "/" + part + ".safetensors";
    CHECK(contents_of(in_two + file) == contents_of(FIXTURES "/checkpoint_v2" + file));
  }
  // Its release rounded with another random stream, so an unbroken run is only close.
  here.self.go_to(2);
  CHECK(std::ranges::equal(here.self.finish().weights[0], train(second_fixture_job(2)).weights[0],
                           [](float a, float b) { return std::fabs(a - b) <= 2e-3F; }));
}

}  // namespace
}  // namespace test
