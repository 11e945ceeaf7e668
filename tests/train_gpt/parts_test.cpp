// The parts around the model: data, initial weights, the log's format and console output.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "console.hpp"
#include "corpus.hpp"
#include "model/architecture.hpp"
#include "random.hpp"
#include "run_log.hpp"
#include "sampling.hpp"
#include "schedule.hpp"
#include "support/catch.hpp"

namespace train_gpt {
namespace {

/// 250 bytes, each equal to its position; the last 25 are held back.
corpus counting_corpus(std::size_t context) {
  std::string text;
  for (int i = 0; i < 250; ++i) {
    text += static_cast<char>(i);
  }
  return {text, "counting", context};
}

TEST_CASE("training batches cover the training text and nothing else", "[train_gpt]") {
  const batch drawn = counting_corpus(4).training_batch(1, 1, 0, 3000);
  REQUIRE(drawn.inputs.size() == 12000);
  std::set<token> seen;
  for (std::size_t i = 0; i < drawn.inputs.size(); ++i) {
    REQUIRE(drawn.inputs[i] == drawn.inputs[i - (i % 4)] + (i % 4));
    REQUIRE(drawn.targets[i] == drawn.inputs[i] + 1);
    seen.insert({drawn.inputs[i], drawn.targets[i]});
  }
  CHECK(seen.size() == 225);
  CHECK(*seen.rbegin() == 224);
}

TEST_CASE("a sequence depends on the seed, the step and its number alone", "[train_gpt]") {
  const corpus data = counting_corpus(4);
  const std::vector<token> whole = data.training_batch(1, 7, 0, 6).inputs;
  CHECK(std::ranges::equal(data.training_batch(1, 7, 4, 2).inputs, std::span{whole}.last(8)));
  CHECK(data.training_batch(2, 7, 0, 6).inputs != whole);
  CHECK(data.training_batch(1, 8, 0, 6).inputs != whole);
}

TEST_CASE("validation uses the last tenth, without overlap", "[train_gpt]") {
  const std::vector<batch> batches = counting_corpus(8).validation_batches(2);
  REQUIRE(batches.size() == 2);
  CHECK(batches[0].inputs.size() == 16);
  token next = 225;
  for (const batch& each : batches) {
    for (const token input : each.inputs) {
      CHECK(input == next++);
    }
  }
  CHECK(batches[1].targets.back() == 249);
  CHECK(corpus(std::string(100'000, 'x'), "long", 4).validation_batches(8).size() == 512 / 8);
}

TEST_CASE("GPT-2 small has its published number of parameters", "[train_gpt]") {
  const gpt_config gpt2{
      .vocabulary = 50257, .context = 1024, .width = 768, .heads = 12, .layers = 12};
  std::size_t parameters = 0;
  for (const tensor_description& tensor : describe_outer(gpt2).tensors) {
    parameters += tensor.size();
  }
  for (const tensor_description& tensor : describe_block(gpt2, 0).tensors) {
    parameters += gpt2.layers * tensor.size();
  }
  CHECK(parameters == 124'439'808);
  CHECK(describe_block(gpt2, 3).tensors[block::mlp_c_fc].name == "h.3.mlp.c_fc.weight");
  CHECK(describe_block(gpt2, 3).tensors[block::mlp_c_fc].shape ==
        std::vector<std::size_t>{768, 3072});
}

TEST_CASE("initial weights have the mean and deviation asked for", "[train_gpt]") {
  const tensor_description tensor{
      .name = "t", .shape = {100'000}, .initial_mean = 1, .initial_deviation = 0.5};
  double mean = 0;
  double variance = 0;
  for (std::size_t i = 0; i < tensor.size(); ++i) {
    const double value = tensor.initial_value(1, 0, i);
    mean += value / 100'000;
    variance += (value - 1) * (value - 1) / 100'000;
  }
  CHECK(std::abs(mean - 1) < 0.005);
  CHECK(std::abs(std::sqrt(variance) - 0.5) < 0.005);
  CHECK(tensor.initial_value(1, 0, 0) != tensor.initial_value(1, 1, 0));
  CHECK(tensor.initial_value(1, 0, 0) != tensor.initial_value(2, 0, 0));
}

TEST_CASE("the rate warms up, decays and then stays", "[train_gpt]") {
  CHECK(rate_factor(1) == 0.02);
  CHECK(rate_factor(50) == 1);
  CHECK(std::abs(rate_factor(525) - 0.55) < 1e-15);
  CHECK(rate_factor(1000) == 0.1);
  CHECK(rate_factor(1'000'000) == 0.1);
}

TEST_CASE("tokens are picked in proportion to their probability", "[train_gpt]") {
  const std::array logits{0.0F, std::numbers::ln2_v<float>, 0.0F};
  CHECK(pick_token(logits, 1, 0.24) == 0);
  CHECK(pick_token(logits, 1, 0.26) == 1);
  CHECK(pick_token(logits, 1, 0.76) == 2);
  CHECK(pick_token(logits, 0.5, 0.82) == 1);  // The odds are now 1:4:1.

  const float nan = std::numeric_limits<float>::quiet_NaN();
  CHECK(pick_token(std::array{nan, nan}, 1, 0.5) < 2);
}

TEST_CASE("a sample feeds on its own output", "[train_gpt]") {
  const predictor repeat_oldest = [](std::span<const token> window) {
    std::vector<float> logits(256, -1000);
    logits.at(window.front()) = 0;
    return logits;
  };
  const std::vector<token> prompt{'a', 'b', 0xff};
  CHECK(spell(sample_tokens(repeat_oldest, prompt, 7, 1), byte_spellings()) ==
        "ab\xff"
        "ab\xff"
        "a");
}

TEST_CASE("the keys of vocab.json stand for bytes", "[train_gpt]") {
  CHECK(bytes_of_piece("\u0120the\u010a") == " the\n");
  CHECK(bytes_of_piece("caf\u00c3\u00a9") == "caf\u00e9");
  CHECK(bytes_of_piece("\u0100\u0121\u0142\u0143") == std::string("\0\x7f\xa0\xad", 4));
  for (const char* foreign : {"\u0144", "\u2581the", "a\xc3"}) {
    CHECK(bytes_of_piece(foreign).empty());
  }
}

TEST_CASE("records are JSON, with null for what is not finite", "[train_gpt]") {
  const double infinity = std::numeric_limits<double>::infinity();
  CHECK(to_json(step_record{3, 0.1 + 0.2, 1e30, 0.5, false, 4096}) ==
        R"({"step": 3, "loss": 0.30000000000000004, "grad_norm": 1e+30, "lr": 0.5, )"
        R"("skipped": false, "rss_bytes": 4096})");
  CHECK(to_json(step_record{4, std::nan(""), infinity, 0, true, {}}) ==
        R"({"step": 4, "loss": null, "grad_norm": null, "lr": 0, )"
        R"("skipped": true, "rss_bytes": null})");
  CHECK(to_json(final_record{"avx2", 10, -infinity, 160, "00ff"}) ==
        R"({"isa": "avx2", "parameters": 10, "val_loss": null, "planned_bytes": 160, )"
        R"("weights_hash": "00ff"})");
}

TEST_CASE("progress in a pipe is a few plain lines of mean losses", "[train_gpt]") {
  std::ostringstream out;
  progress meter(out, false, 201, 64);
  for (std::uint64_t step = 1; step <= 201; ++step) {
    meter.update({step, static_cast<double>(step), 1, 1, step == 201, {}});
  }
  const std::string text = out.str();
  CHECK(std::ranges::count(text, '\n') == 22);
  CHECK(text == printable(text));
  CHECK(text.starts_with("step   1/201   loss 1.000 "));
  CHECK(text.find("step  20/201   loss 15.500 ") != std::string::npos);
  CHECK(text.ends_with(" tokens/s   0:00 left   1 skipped\n"));
}

TEST_CASE("raw bytes are made readable", "[train_gpt]") {
  CHECK(printable({"a\0\x1b[2J\r\n\t\x7f\x9b~", 12}) == "a\\x00\\x1b[2J\\x0d\n\t\\x7f\\x9b~");
}

}  // namespace
}  // namespace train_gpt
