// --save, --resume and --export, with the real program.
#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <iomanip>
#include <random>
#include <sstream>
#include <string>

#include "program.hpp"
#include "support/catch.hpp"

namespace train_gpt::testing {
namespace {

using std::chrono::microseconds;

std::ptrdiff_t entries_in(const std::filesystem::path& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

void check_same_run(const training_run& actual, const training_run& expected) {
  CHECK(actual.hash() == expected.hash());
  for (const char* key : {"step", "loss", "lr"}) {
    CHECK(actual.column(key) == expected.column(key));
  }
}

TEST_CASE("a run that is killed again and again ends as an unbroken one", "[train_gpt]") {
  const workspace here;
  const std::string flags = "--steps 150 --precision fp16 ";
  const training_run unbroken = here.train(flags);
  REQUIRE(std::ranges::any_of(unbroken.steps,
                              [](const record& r) { return r.at("skipped") == "true"; }));
  std::filesystem::remove(here.path() / "log.jsonl");

  const std::string saving = flags + "--save saves --save-every 2 --keep 2 --resume saves ";
  std::mt19937 random(7);
  int killed = 0;
  for (int lines = 0; lines < 130; lines += 9) {
    const std::string stage =
        "--zero " + std::to_string(random() % 4) + (lines % 2 == 0 ? " --save-in-background" : "");
    const outcome end = here.interrupt(saving + stage + " --data text.txt --log log.jsonl", SIGKILL,
                                       "log.jsonl", lines, microseconds{random() % 8000});
    CAPTURE(lines, end.errors);
    REQUIRE((end.status == -SIGKILL || end.status == 0));
    killed += end.status == -SIGKILL ? 1 : 0;
  }
  CHECK(killed > 0);
  const training_run resumed = here.train(saving + "--save-in-background");
  CHECK(contains(resumed.output, "resume     after step "));
  check_same_run(resumed, unbroken);
  CHECK(entries_in(here.path() / "saves") == 2);
}

TEST_CASE("SGD, LAMB and Muon end alike at every stage, offloaded and resumed", "[train_gpt]") {
  const workspace here;
  const std::string rule = GENERATE("sgd", "momentum_sgd", "lamb", "muon");
  const std::string flags = "--ranks 3 --optimizer " + rule;
  const training_run unbroken = here.train(flags + " --zero 0");
  for (const std::string stage : {" --zero 1", " --zero 2", " --zero 3", " --zero 1 --offload nvme",
                                  " --zero 3 --offload nvme"}) {
    CAPTURE(rule, stage);
    check_same_run(here.train(flags + stage), unbroken);
  }
  CHECK(here.train(flags + " --steps 2 --zero 3 --offload nvme --save saves").steps.size() == 2);
  const training_run resumed = here.train(flags + " --zero 2 --resume saves");
  CHECK(contains(resumed.output, "after step 2"));
  check_same_run(resumed, unbroken);
}

TEST_CASE("SIGTERM and Ctrl-C save and exit cleanly", "[train_gpt]") {
  const workspace here;
  const outcome stopped =
      here.interrupt("--data text.txt --log log.jsonl --steps 1000000 --save saves",
                     GENERATE(SIGTERM, SIGINT), "log.jsonl", 3, microseconds{0});
  REQUIRE(stopped.status == 0);
  const auto done = std::ranges::count(here.read("log.jsonl"), '\n');
  CHECK(contains(stopped.output, "stopped and saved after step " + std::to_string(done) + ";"));

  const std::string steps = "--steps " + std::to_string(done + 3);
  const training_run resumed = here.train(steps + " --resume saves");
  CHECK(contains(resumed.output, "after step " + std::to_string(done) + ","));
  check_same_run(resumed, here.train(steps));
}

TEST_CASE("a resumed run says what it found and what has changed", "[train_gpt]") {
  const workspace here;
  const training_run first = here.train("--save saves --save-every 3 --resume saves");
  CHECK(contains(first.output, "no checkpoint in saves yet"));
  check_same_run(here.train("--resume saves"), first);
  CHECK(contains(here.train("--resume saves --steps 2").output, "past --steps 2"));
  CHECK(contains(here.train("--resume saves --ranks 3").output, "step was 4, and is now 6"));

  const auto refusal = [&](const std::string& flags) {
    const outcome end = here.run("--data text.txt " + flags);
    return end.status == 0 ? "it ran" : end.errors;
  };
  CHECK(contains(refusal("--resume saves --heads 5"), "use --heads 3"));
  CHECK(contains(refusal("--resume saves --optimizer lion"), "the rule is adamw"));
  CHECK(contains(refusal("--resume saves --layers 3"), "is only here"));
  CHECK(contains(refusal("--save-every 2"), "add --save DIR"));
  CHECK(contains(refusal("--save text.txt/below"), "give --save another path"));
  CHECK(contains(refusal("--export saves"), "is a folder"));
  CHECK(contains(refusal("--export text.txt"), "would overwrite the data"));

  here.write("saves/checkpoint-000002-step-4/weights-00001.safetensors", "ruined");
  const training_run recovered = here.train("--resume saves");
  CHECK(contains(here.read("stderr"), "Falling back to 'saves/checkpoint-000001-step-3'"));
  check_same_run(recovered, first);
}

TEST_CASE("a run that forgets --resume removes no checkpoint", "[train_gpt]") {
  const workspace here;
  static_cast<void>(here.train("--save saves --save-every 1"));
  CHECK(entries_in(here.path() / "saves") == 3);
  static_cast<void>(here.train("--save saves --save-every 1"));
  CHECK(contains(here.read("stderr"), "did you mean --resume saves?"));
  CHECK(entries_in(here.path() / "saves") == 7);
}

TEST_CASE("--export writes the weights that weights_hash is of", "[train_gpt]") {
  const workspace here;
  const training_run trained = here.train("--export out/model.safetensors");
  const std::string file = here.read("out/model.safetensors");
  const std::size_t parameters = std::stoul(trained.last.at("parameters"));
  std::uint64_t hash = 0xcbf29ce484222325U;
  for (const char byte : file.substr(file.size() - 4 * parameters)) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3U;
  }
  std::ostringstream digits;
  digits << '"' << std::hex << std::setfill('0') << std::setw(16) << hash << '"';
  CHECK(digits.str() == trained.hash());

  static_cast<void>(here.train("--export out/model.safetensors --export-type bf16"));
  CHECK(contains(here.read("out/model.safetensors"), R"("dtype":"BF16")"));
  CHECK(entries_in(here.path() / "out") == 1);
}

}  // namespace
}  // namespace train_gpt::testing
