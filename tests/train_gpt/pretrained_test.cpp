// --model, with the real program.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "program.hpp"
#include "refusals.hpp"
#include "support/catch.hpp"
#include "tiny_gpt2.hpp"

namespace train_gpt::testing {
namespace {

/// 130 ids from all over the vocabulary, of which the last 13 are held back.
std::vector<std::uint32_t> some_ids() {
  std::vector<std::uint32_t> ids(130);
  for (std::uint32_t i = 0; i < ids.size(); ++i) {
    ids[i] = 600 - (59 * (i % 11));
  }
  return ids;
}

/// Has `model` in the folder gpt2, and runs it on `some_ids`.
struct model_workspace : workspace {
  explicit model_workspace(const tiny_gpt2& model = tiny_gpt2())
      : workspace("--model gpt2 --batch 2 --steps 4 --sample 0") {
    model.write(*this, "gpt2");
    write("text.txt", token_file(some_ids()));
  }
};

/// On the one or two sequences that fit into the ids held back.
double expected_val_loss(const reference_gpt& model, std::size_t context) {
  const std::vector<std::uint32_t> ids = some_ids();
  const std::size_t sequences = 12 / context;
  double loss = 0;
  for (std::size_t sequence = 0; sequence < sequences; ++sequence) {
    const auto text = std::span{ids}.last(13).subspan(sequence * 12 / sequences);
    const auto predictions = model(text.first(context));
    for (std::size_t i = 0; i < context; ++i) {
      loss -= predictions[i][text[i + 1]];
    }
  }
  return loss / static_cast<double>(sequences * context);
}

double val_loss_of(const training_run& run) { return std::stod(run.last.at("val_loss")); }

TEST_CASE("a model is loaded and exported under its own names", "[train_gpt]") {
  const std::string prefix = GENERATE("", "transformer.");
  const tiny_gpt2 model(prefix);
  tiny_gpt2 with_extras = model;
  with_extras.tensors[prefix + "h.0.attn.bias"] = {{1, 1, 1, 1}, {1}};
  with_extras.tensors[prefix + "h.1.attn.masked_bias"] = {{1}, {-1e4}};
  with_extras.tensors["lm_head.weight"] = model.tensors.at(prefix + "wte.weight");
  const model_workspace here(with_extras);

  const training_run whole = here.train("--precision fp32 --lr 0 --export same");
  CHECK(read_tensors(here.read("same/model.safetensors")) == model.tensors);
  const reference_gpt reference = reference_with(model.tensors);
  CHECK(std::abs(val_loss_of(whole) - expected_val_loss(reference, 12)) < 1e-5);
  const training_run shorter = here.train("--precision fp32 --lr 0 --context 5 --ranks 3");
  CHECK(std::abs(val_loss_of(shorter) - expected_val_loss(reference, 5)) < 1e-5);

  std::filesystem::rename(here.path() / "gpt2/model.safetensors", here.path() / "gpt2/part");
  std::string index;
  for (const auto& [name, tensor] : model.tensors) {
    index.append(index.empty() ? "\"" : ",\"").append(name).append(R"(": "part")");
  }
  here.write("gpt2/model.safetensors.index.json", R"({"weight_map": {)" + index + "}}");
  CHECK(here.train("--precision fp32 --lr 0").hash() == whole.hash());
}

TEST_CASE("a head that is not the embedding is refused by name", "[train_gpt]") {
  tiny_gpt2 model("transformer.");
  auto& [shape, values] = model.tensors["lm_head.weight"] =
      model.tensors.at("transformer.wte.weight");
  if (GENERATE(true, false)) {
    values.back() += 0.5F;
  } else {
    shape = {values.size()};
  }
  const model_workspace here(model);
  CHECK(contains(here.run("--data text.txt").errors,
                 "'lm_head.weight' that differs from 'transformer.wte.weight'"));
}

TEST_CASE("a Git LFS pointer for the model or the data says how to get the file", "[train_gpt]") {
  const model_workspace here;
  here.write(GENERATE("gpt2/model.safetensors", "gpt2/config.json", "text.txt"),
             "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 548105171\n");
  CHECK(contains(here.run("--data text.txt").errors, "run git lfs pull"));
}

TEST_CASE("fine-tuning learns, and exports a folder that is a model again", "[train_gpt]") {
  const tiny_gpt2 model("transformer.");
  const model_workspace here(model);
  here.write("gpt2/merges.txt", "a b\n");
  const training_run tuned = here.train("--precision fp32 --lr 0.1 --steps 40 --export tuned");
  CHECK(val_loss_of(tuned) < 0.5 * expected_val_loss(reference_with(model.tensors), 12));
  const reference_gpt exported = reference_with(read_tensors(here.read("tuned/model.safetensors")));
  CHECK(std::abs(val_loss_of(tuned) - expected_val_loss(exported, 12)) < 1e-5);
  CHECK(here.read("tuned/merges.txt") == "a b\n");
  CHECK(contains(here.read("tuned/config.json"), R"("dtype": "float32")"));
  CHECK(contains(here.read("tuned/config.json"), R"("resid_pdrop": 0.1)"));
  CHECK(here.train("--model tuned --precision fp32 --lr 0").hash() == tuned.hash());

  const training_run gentle = here.train("--export tuned/model.safetensors --export-type bf16");
  CHECK(std::abs(gentle.column("lr").at(0) - (1e-4 / 50)) < 1e-18);
  CHECK(contains(here.read("tuned/config.json"), R"("dtype": "bfloat16")"));
  CHECK(here.train("--model tuned").steps.size() == 4);

  CHECK(contains(here.run("--data text.txt --export bare.safetensors").errors, "weights alone"));
  CHECK(read_tensors(here.read("bare.safetensors")).size() == model.tensors.size());
  CHECK_FALSE(std::filesystem::exists(here.path() / "config.json"));
}

TEST_CASE("a fine-tuned model has one hash for all stages, offload and resuming", "[train_gpt]") {
  const model_workspace here;
  const std::string flags =
      std::string("--lr 0.1 --context 7 --precision ") + GENERATE("fp32", "bf16", "fp16");
  const std::string hash = here.train(flags + " --zero 0 --steps 8").hash();
  CHECK(here.train(flags + " --steps 5 --save run").hash() != hash);
  for (const std::string variant : {" --zero 1", " --zero 2", " --zero 3", " --no-overlap",
                                    " --offload nvme", " --resume run --zero 2"}) {
    CAPTURE(flags, variant);
    CHECK(here.train(flags + variant + " --steps 8").hash() == hash);
  }
  CHECK(contains(here.train(flags + " --resume run --context 9").output,
                 "--context was 7, and is now 9"));
}

TEST_CASE("the sample is spelt by the model's tokenizer, or else shown as ids", "[train_gpt]") {
  // Whatever it reads, this model all but certainly writes token 600.
  tiny_gpt2 model;
  model.tensors["ln_f.weight"].values.assign(6, 0);
  model.tensors["ln_f.bias"].values.assign(6, 1);
  model.tensors["wte.weight"].values.back() = 50;
  const model_workspace here(model);
  CHECK(here.train("--sample 2").output.ends_with("sample:\n<600><600>\n"));
  here.write("gpt2/tokenizer.json", R"({"model": {"vocab": {"\u0120to": 600, "far": 601}}})");
  CHECK(here.train("--sample 2").output.ends_with("sample:\n to to\n"));
  here.write("gpt2/vocab.json", R"({"x\u010a": 600})");
  CHECK(here.train("--sample 2").output.ends_with("sample:\nx\nx\n\n"));
}

TEST_CASE("a model with a vocabulary of 256 reads plain text", "[train_gpt]") {
  const workspace here;
  const training_run first = here.train("--precision fp32 --export bytes/model.safetensors");
  here.write("bytes/config.json", R"({"model_type": "gpt2", "vocab_size": 256, "n_positions": 8,
                                      "hidden_size": 15, "n_head": 3, "n_layer": 2})");
  CHECK(here.train("--model bytes --precision fp32 --lr 0").last == first.last);
}

TEST_CASE("flags that contradict the model are refused", "[train_gpt]") {
  const model_workspace here;
  check_refused(here, 2,
                {{"--layers 4", "--layers is 4, but the model in 'gpt2' has 2; leave out --layers"},
                 {"--width=128", "--width is 128, but the model in 'gpt2' has 6"},
                 {"--heads 3", "--heads is 3, but the model in 'gpt2' has 2"},
                 {"--context 13", "--context is 13, but the model in 'gpt2' has 12 positions"}});
  CHECK(here.train("--layers 2 --width 6 --heads 2 --context 12").hash() == here.train("").hash());
}

TEST_CASE("a config that is not of this GPT-2 is refused", "[train_gpt]") {
  const model_workspace here;
  const auto refused = [&](const std::string& key, const std::string& value,
                           const std::string& message) {
    tiny_gpt2 model;
    model.config[key] = value;
    model.write(here, "gpt2");
    check_refused(here, 1, {{"", message}});
  };
  refused("model_type", R"("llama")", R"(model_type is "llama", not "gpt2")");
  refused("activation_function", R"("gelu")", R"(is "gelu", and train_gpt implements only)");
  refused("layer_norm_epsilon", "1e-6", "layer_norm_epsilon is 1e-06, and");
  refused("n_inner", "12", "n_inner is 12, and train_gpt implements only [null,24]");
  refused("scale_attn_weights", "false", "scale_attn_weights is false");
  refused("scale_attn_by_inverse_layer_idx", "true", "layer_idx is true");
  refused("add_cross_attention", "true", "add_cross_attention is true");
  refused("tie_word_embeddings", "false", "tie_word_embeddings is false");
  refused("pruned_heads", R"({"0": [1]})", "pruned_heads is");
  refused("quantization_config", "{}", "quantization_config is");
  refused("n_head", "4", "n_head 4 does not divide n_embd 6");
  refused("n_head", "0", "n_head is 0, not a whole number from 1 to 65536");
  refused("n_embd", R"("6")", R"(n_embd is "6", not a whole number)");
  refused("n_layer", "2,", "'gpt2/config.json': its JSON is not valid");
  refused("n_layer", std::string(100'000, '[') + std::string(100'000, ']'), "at most 64 levels");
  refused("n_layer", "1", "include 'h.1.attn.c_attn.bias', which the GPT-2 of its config.json");
  refused("n_layer", "3", "'h.2.ln_1.weight' is only here");
  refused("vocab_size", "700", "tensor 'wte.weight' is");
}

TEST_CASE("missing and damaged files of a model are refused", "[train_gpt]") {
  const model_workspace here;
  check_refused(here, 1, {{"--model nowhere", "'nowhere/config.json': No such file"}});
  here.write("gpt2/vocab.json", "[]");
  check_refused(here, 1, {{"--sample 1", "'gpt2/vocab.json': its JSON is not an object"}});
  here.write("gpt2/model.safetensors", here.read("gpt2/model.safetensors").substr(0, 5000));
  check_refused(here, 1, {{"", "cannot use 'gpt2/model.safetensors'"}});
  std::filesystem::remove(here.path() / "gpt2/model.safetensors");
  check_refused(here, 1, {{"", "'gpt2': it has no model.safetensors"}});
}

TEST_CASE("data that does not suit the model is refused", "[train_gpt]") {
  const model_workspace here;
  std::vector<std::uint32_t> ids = some_ids();
  const std::string good = token_file(ids);
  here.write("cut", good.substr(0, good.size() - 4));
  here.write("long", good + 'x');
  here.write("header", good.substr(0, 15));
  here.write("words", std::string(1000, 'x'));
  here.write("few", token_file({1, 2, 3}));
  ids.back() = tiny_gpt2::vocabulary;
  here.write("outside", token_file(ids));
  check_refused(here, 1,
                {{"--data cut", "header gives 130 ids of 4 bytes, but 516 bytes follow"},
                 {"--data long", "but 521 bytes follow"},
                 {"--data header", "'header' is a token file that ends within its header"},
                 {"--data words", "a model with a vocabulary of 601 cannot read bytes"},
                 {"--data few", "it has 3 tokens, and --context 12 needs at least 130"},
                 {"--data outside", "id 601 at position 129, outside the model's vocabulary"}});
  CHECK(contains(here.run("").errors, "'shardstep's headers' is not a token file"));

  const workspace without_model;
  without_model.write("ids", good);
  check_refused(without_model, 1, {{"--data ids", "vocabulary of 256; give --model"}});
}

TEST_CASE("no output replaces the model, or a config of something else", "[train_gpt]") {
  const model_workspace here;
  const std::string weights = here.read("gpt2/model.safetensors");
  here.write("config.json", R"({"train_batch_size": 8})");
  check_refused(here, 1,
                {{"--export gpt2", "would overwrite the model"},
                 {"--log gpt2/config.json", "would overwrite the model"},
                 {"--export text.txt", "cannot write to the folder"},
                 {"--export model.safetensors", "'config.json', which is not a GPT-2's"}});
  CHECK(here.read("gpt2/model.safetensors") == weights);
  CHECK(here.read("config.json") == R"({"train_batch_size": 8})");
}

}  // namespace
}  // namespace train_gpt::testing
