// Runs the snippets of docs/frozen.md.

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <shardstep/io.hpp>

#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace ss = shardstep;

namespace docs::frozen {
namespace {

using optimizer_type = ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>>;
constexpr std::size_t width = 16;

auto all(float value) {
  return [value](auto, auto, std::span<float> values) { std::ranges::fill(values, value); };
}

/// A folder with a model of one tensor, whose weights are all 2.
struct base_model {
  base_model() {
    layout.add_unit("q", {{.name = "q.weight", .shape = {width, width}}});
    ss::frozen_model<float> model(layout, ss::zero<3>{}, ranks);
    model.initialize(all(2));
    ss::export_weights(model, base + "/model.safetensors");
  }

  test::scratch_folder folder;
  std::string base = folder.path();
  ss::single_rank ranks;
  ss::layout layout;
};

TEST_CASE("frozen.md: an adapter is saved and exported without its base") {
  base_model given;
  const std::string& base = given.base;
  const std::string run = base + "/run";
  ss::layout layout;
  for (const ss::listed_tensor& found : ss::list_tensors(base)) {
    layout.add_unit(found.name, {{.name = found.name, .shape = found.shape, .frozen = true}});
  }
  layout.add_unit("adapter", {{.name = "lora_A", .shape = {8, width}},
                              {.name = "lora_B", .shape = {width, 8}}});
  optimizer_type optimizer(layout, {}, given.ranks);
  const auto fill = all(1);

  const auto is_trained = [](const ss::tensor_spec& tensor) { return !tensor.frozen; };
  optimizer.initialize(fill);
  ss::load_weights(optimizer, base, {.may_be_missing = is_trained});

  ss::save_checkpoint(optimizer, run, {.keep = 3, .frozen_once = true});
  ss::export_weights(optimizer, run + "/adapter_model.safetensors", {.include = is_trained});

  CHECK(ss::list_tensors(run + "/adapter_model.safetensors").size() == 2);
  optimizer.initialize(all(0));
  REQUIRE(ss::load_latest_checkpoint(optimizer, run));
  std::vector<float> values(width * width);
  optimizer.read(layout.find_tensor("q.weight"), 0, values);
  CHECK(values == std::vector(width * width, 2.0F));
}

TEST_CASE("frozen.md: a tensor in fp32 is not rounded") {
  base_model given;
  ss::layout& layout = given.layout;
  const ss::unit_id rotary = layout.add_unit(
      "rotary", {{.name = "frequencies", .shape = {32}, .frozen = true, .keep_fp32 = true}});
  optimizer_type optimizer(layout, {}, given.ranks);
  optimizer.initialize(all(0.1F));

  const auto weights = optimizer.gather(rotary);
  const std::span<const float> frequencies = weights.fp32("frequencies");
  CHECK(std::ranges::count(frequencies, 0.1F) == 32);
}

TEST_CASE_METHOD(base_model, "frozen.md: a reference is gathered beside the trained model") {
  const ss::zero_options options{.max_grad_norm = 1.0};
  optimizer_type optimizer(layout, {}, ranks, options);
  optimizer.initialize(all(1));
  std::vector<float> seen;
  const auto forward = [&](const auto& trained, const auto& fixed) {
    seen = {static_cast<float>(trained[0].back()), static_cast<float>(fixed[0].back())};
  };

  ss::frozen_model<ss::bf16> reference(layout, ss::zero<3>{}, ranks, options);
  ss::load_weights(reference, base);

  for (const ss::unit_id unit : layout.units()) {
    forward(optimizer.gather(unit), reference.gather(unit));
  }
  CHECK(seen == std::vector{1.0F, 2.0F});
}

}  // namespace
}  // namespace docs::frozen
