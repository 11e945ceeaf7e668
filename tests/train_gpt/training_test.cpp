// Training with the real program.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "program.hpp"
#include "support/catch.hpp"
#include "tiny_gpt2.hpp"

namespace train_gpt::testing {
namespace {

void check_close(const std::vector<double>& actual, const std::vector<double>& expected,
                 double tolerance) {
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    CAPTURE(i, actual[i], expected[i]);
    CHECK(std::abs(actual[i] - expected[i]) <= tolerance * std::abs(expected[i]));
  }
}

std::set<std::string> keys_of(const record& fields) {
  std::set<std::string> keys;
  for (const auto& [key, value] : fields) {
    keys.insert(key);
  }
  return keys;
}

TEST_CASE("each world size has one weights_hash for all stages and threads", "[train_gpt]") {
  const workspace here;
  const std::string precision =
      GENERATE("--precision fp32", "--precision bf16", "--precision fp16");
  std::set<std::string> hashes;
  for (const std::string ranks : {" --ranks 1", " --ranks 2", " --ranks 3", " --ranks 5"}) {
    const std::string flags = precision + ranks;
    const training_run expected = here.train(flags + " --zero 0 --threads 1");
    hashes.insert(expected.hash());
    for (const std::string variant :
         {" --zero 0 --threads 3", " --zero 1 --threads 1", " --zero 2 --threads 2",
          " --zero 3 --threads 1", " --zero 3 --threads 3"}) {
      CAPTURE(flags, variant);
      const training_run actual = here.train(flags + variant);
      CHECK(actual.hash() == expected.hash());
      CHECK(actual.column("loss") == expected.column("loss"));
      CHECK(actual.last.at("val_loss") == expected.last.at("val_loss"));
    }
  }
  CHECK(hashes.size() == 4);  // More ranks see more text, so the hash does follow the weights.
}

TEST_CASE("tensors large enough to be shared among threads give the same hash", "[train_gpt]") {
  const workspace here;
  const std::string flags = "--width 192 --layers 1 --context 2 --batch 128 --steps 1 ";
  CHECK(here.train(flags + "--zero 0 --threads 1").hash() ==
        here.train(flags + "--zero 3 --threads 3").hash());
}

TEST_CASE("each instruction set gives the scalar code's weights_hash", "[train_gpt]") {
  const workspace here;
  const std::string isa = GENERATE("auto", "avx2", "avx512", "neon");
  if (const outcome probe = here.run("--data text.txt --isa " + isa);
      isa != "auto" && probe.status != 0) {
    REQUIRE(contains(probe.errors, isa));
    WARN("skipped: " << probe.errors);
    return;
  }
  for (const std::string flags :
       {"--optimizer adamw --precision bf16 --isa ", "--optimizer adam --precision fp32 --isa ",
        "--optimizer lion --precision fp16 --isa ",
        "--optimizer adagrad --precision bf16 --isa "}) {
    CAPTURE(flags, isa);
    const training_run scalar = here.train(flags + "scalar");
    const training_run vector = here.train(flags + isa);
    CHECK(vector.hash() == scalar.hash());
    CHECK(scalar.last.at("isa") == "\"scalar\"");
    CHECK((isa == "auto" || vector.last.at("isa") == '"' + isa + '"'));
  }
}

TEST_CASE("the loss falls with each optimizer and precision", "[train_gpt]") {
  const workspace here;
  std::set<std::string> hashes;
  for (const std::string optimizer :
       {"adamw", "adam", "lion", "adagrad", "sgd", "momentum_sgd", "lamb", "muon"}) {
    // LAMB moves each tensor by a share of its size, so it starts slowly.
    std::string flags = optimizer == "lamb" ? "--steps 400" : "--steps 100";
    flags += " --width 24 --layers 1 --optimizer=" + optimizer;
    for (const std::string precision :
         {" --precision=fp32", " --precision=bf16", " --precision=fp16"}) {
      CAPTURE(flags, precision);
      const training_run run = here.train(flags + precision);
      CHECK(std::abs(run.column("loss").front() - std::log(256)) < 0.1);
      CHECK(run.column("loss").back() < 4);
      CHECK(std::stod(run.last.at("val_loss")) < 4);
      hashes.insert(run.hash());
    }
  }
  CHECK(hashes.size() == 24);  // No choice falls back to another.
}

TEST_CASE("Muon orthogonalises Q, K and V apart, and knows outputs from inputs", "[train_gpt]") {
  constexpr std::size_t width = 15;
  const workspace here;
  const auto weights_after_a_step = [&](const std::string& lr) {
    static_cast<void>(here.train("--optimizer muon --precision fp32 --batch 32 --steps 1 --lr " +
                                 lr + " --export w.safetensors"));
    return read_tensors(here.read("w.safetensors"));
  };
  const auto before = weights_after_a_step("0");
  const auto after = weights_after_a_step("0.5");  // The warm-up makes that 0.01.

  // The mean square of the singular values of the step, in some columns of a tensor.
  const auto mean_square = [&](const std::string& name, std::size_t first, std::size_t last) {
    const stored_tensor& tensor = after.at(name);
    double sum = 0;
    for (std::size_t i = 0; i < tensor.values.size(); ++i) {
      const std::size_t column = i % tensor.shape[1];
      const double step = (tensor.values[i] - before.at(name).values[i]) / 0.01;
      sum += first <= column && column < last ? step * step : 0;
    }
    return sum / width;
  };
  const auto near_one = test::WithinAbs(0.9, 0.4);
  for (const std::size_t first : {std::size_t{0}, width, 2 * width}) {
    CHECK_THAT(mean_square("h.1.attn.c_attn.weight", first, first + width), near_one);
  }
  CHECK_THAT(mean_square("h.1.mlp.c_fc.weight", 0, 4 * width) / 4, near_one);
  CHECK_THAT(mean_square("h.1.mlp.c_proj.weight", 0, width), near_one);
  // AdamW's first step moves each of the 8 rows by its own rate in every column.
  CHECK_THAT(mean_square("wpe.weight", 0, width) / 8, test::WithinRel(0.3 * 0.3, 0.02));
}

TEST_CASE("ranks and micro-batches reproduce one large unsharded batch", "[train_gpt]") {
  const workspace here;
  const training_run whole = here.train("--precision fp32 --ranks 1 --zero 0 --batch 30");
  for (const std::string split :
       {"--ranks 2 --batch 15 --zero 3", "--ranks 3 --batch 10 --zero 2",
        "--ranks 5 --batch 6 --zero 1", "--ranks 1 --batch 10 --accumulate 3 --zero 0",
        "--ranks 2 --batch 5 --accumulate 3 --zero 1",
        "--ranks 3 --batch 2 --accumulate 5 --zero 2",
        "--ranks 5 --batch 3 --accumulate 2 --zero 3"}) {
    CAPTURE(split);
    const training_run parts = here.train("--precision fp32 " + split);
    check_close(parts.column("loss"), whole.column("loss"), 1e-6);
    check_close(parts.column("grad_norm"), whole.column("grad_norm"), 1e-5);
    check_close({std::stod(parts.last.at("val_loss"))}, {std::stod(whole.last.at("val_loss"))},
                1e-6);
  }
}

TEST_CASE("loss scaling leaves the gradient norm as it is", "[train_gpt]") {
  const workspace here;
  const std::string flags = "--steps 1 --batch 16 --accumulate 2 --precision ";
  check_close(here.train(flags + "fp16").column("grad_norm"),
              here.train(flags + "fp32").column("grad_norm"), 1e-2);
}

TEST_CASE("a short run is the beginning of a long one, unless the seed differs", "[train_gpt]") {
  const workspace here;
  const training_run brief = here.train("--steps 60");
  training_run longer = here.train("--steps 70");
  longer.steps.resize(60);
  CHECK(brief.column("lr") == longer.column("lr"));
  CHECK(brief.column("loss") == longer.column("loss"));
  CHECK(here.train("--steps 1 --seed 2").column("loss")[0] != brief.column("loss")[0]);
}

TEST_CASE("the log has a record for each step and one for the run", "[train_gpt]") {
  const workspace here;
  const training_run run = here.train("--steps 3 --lr 0.5");
  for (const record& step : run.steps) {
    CHECK(keys_of(step) ==
          std::set<std::string>{"step", "loss", "grad_norm", "lr", "skipped", "rss_bytes"});
    CHECK(step.at("skipped") == "false");
#ifdef __linux__
    CHECK(std::stod(step.at("rss_bytes")) > std::stod(run.last.at("planned_bytes")));
#endif
  }
  CHECK(run.column("step") == std::vector<double>{1, 2, 3});
  check_close(run.column("lr"), {0.01, 0.02, 0.03}, 1e-15);
  CHECK(keys_of(run.last) ==
        std::set<std::string>{"isa", "parameters", "val_loss", "planned_bytes", "weights_hash"});
  // Embeddings and ln_f, then two blocks of 12 w^2 + 13 w, at a width w of 15.
  CHECK(std::stoi(run.last.at("parameters")) ==
        ((256 + 8 + 2) * 15) + (2 * ((12 * 15 * 15) + (13 * 15))));
  CHECK(run.hash().size() == 18);
}

TEST_CASE("each stage plans less memory than the one before, and sharing less again",
          "[train_gpt]") {
  const workspace here;
  const auto planned = [](const training_run& run) {
    return std::stod(run.last.at("planned_bytes"));
  };
  double before = HUGE_VAL;
  for (const std::string stage : {"0", "1", "2", "3"}) {
    const std::string flags = "--steps 1 --layers 24 --width 24 --ranks 4 --zero " + stage;
    const training_run copying = here.train(flags + " --no-shared-memory");
    const training_run sharing = here.train(flags);
    CHECK(planned(copying) < before);
    CHECK(planned(sharing) < planned(copying));
    CHECK(contains(copying.output, "exchange   copying, because share_memory is off"));
    CHECK(contains(sharing.output, "exchange   in place"));
    CHECK(sharing.hash() == copying.hash());
    before = planned(copying);
  }
}

TEST_CASE("file offload gives the same hash, within a budget that memory alone exceeds",
          "[train_gpt]") {
  const workspace here;
  const std::string model = "--steps 2 --layers 8 --width 132 ";
  const training_run in_memory = here.train(model);
  const std::string budget = " --memory-budget " + in_memory.last.at("planned_bytes");
  const outcome refused = here.run("--data text.txt " + model + budget);
  CHECK(refused.status == 1);
  CHECK(contains(refused.errors, "under the memory budget"));
  CHECK(contains(refused.errors, "offloaded to disk"));

  const std::string offload = model + "--offload nvme --offload-dir swap";
  CHECK(here.train(offload + " --zero 1").hash() == in_memory.hash());
  const training_run in_files = here.train(offload + budget);
  CHECK(in_files.hash() == in_memory.hash());
  CHECK(contains(in_files.output, "per rank in swap: "));
  CHECK(std::filesystem::is_empty(here.path() / "swap"));
}

TEST_CASE("steps that overflow are skipped and logged as such", "[train_gpt]") {
  // The first update takes the weights beyond the range of fp16.
  const training_run run = workspace().train("--precision fp16 --lr 1e9 --steps 3 --sample 20");
  CHECK(run.steps.at(2).at("skipped") == "true");
  CHECK(run.steps.at(2).at("loss") == "null");
  CHECK(run.steps.at(2).at("grad_norm") == "null");
  CHECK(run.last.at("val_loss") == "null");
  CHECK(contains(run.output, "2 skipped"));
}

TEST_CASE("without --data it trains on the headers, from any directory", "[train_gpt]") {
  const outcome result = workspace().run("--sample 200 --batch 64 --steps 1");
  CAPTURE(result.output, result.errors);
  REQUIRE(result.status == 0);
  for (const char* part : {"headers", "isa", "per rank", "tokens/s", "left", "val_loss"}) {
    CHECK(contains(result.output, part));
  }
  // An untrained model writes every byte value; none may reach the terminal as it is.
  CHECK(contains(result.output, "\\x"));
  CHECK(std::ranges::all_of(result.output, [](char letter) {
    return letter == '\n' || letter == '\t' || (letter >= ' ' && letter <= '~');
  }));
}

TEST_CASE("--help lists the flags and does nothing else", "[train_gpt]") {
  const workspace here;
  const outcome result = here.run("--log log.jsonl --help");
  CHECK(result.status == 0);
  CHECK(contains(result.output, "--optimizer adamw|adam|lion|adagrad"));
  CHECK_FALSE(std::filesystem::exists(here.path() / "log.jsonl"));
}

}  // namespace
}  // namespace train_gpt::testing
