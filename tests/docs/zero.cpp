// Runs the snippets of docs/zero.md, docs/memory.md and docs/checkpoints.md.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <ranges>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/io.hpp>
#include <shardstep/shardstep.hpp>

#include "docs/reference.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace ss = shardstep;

namespace docs {
namespace {

using optimizer_type = ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>>;

void fill(ss::tensor_id /*tensor*/, std::size_t first, std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = initial_weight(first + i);
  }
}

/// Sets the gradients of a unit to `scale` times those of step `t`.
void write_gradients(const optimizer_type::gradients_view& gradients, long t, double scale) {
  for (std::size_t k = 0; k < gradients.size(); ++k) {
    const std::span<ss::bf16> values = gradients[k];
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = ss::bf16(static_cast<float>(scale) * gradient_at(i, t));
    }
  }
}

/// What one rank saw in the loop of docs/zero.md.
struct rank_log {
  int rank = 0;
  /// The weight and the bias, as the last forward pass got them.
  std::array<std::vector<ss::bf16>, 2> gathered;
  std::vector<ss::step_report> reports;
};

thread_local rank_log* this_rank = nullptr;

void forward(ss::unit_id /*unit*/, const optimizer_type::weights_view& weights) {
  for (std::size_t k = 0; k < weights.size(); ++k) {
    this_rank->gathered.at(k).assign(weights[k].begin(), weights[k].end());
  }
}

/// Rank r has r + 1 times the usual gradient, so the mean of 4 ranks is 2.5 times that.
void backward(ss::unit_id /*unit*/, const optimizer_type::weights_view& /*weights*/,
              const optimizer_type::gradients_view& gradients, double loss_scale) {
  write_gradients(gradients, std::ssize(this_rank->reports) + 1,
                  loss_scale * (this_rank->rank + 1));
}

double rate(int step) { return 0.5 / step; }

void record(const ss::step_report& report) { this_rank->reports.push_back(report); }

/// The one tensor of the other snippets' model has this many elements.
constexpr std::size_t small_size = 40;

ss::layout layout_of(const std::vector<ss::tensor_spec>& tensors) {
  ss::layout layout;
  layout.add_unit("only", tensors);
  return layout;
}

ss::layout small_layout() { return layout_of({{.name = "w", .shape = {small_size}}}); }

std::vector<float> weights_of(optimizer_type& optimizer, const char* name) {
  std::vector<float> weights(small_size);
  optimizer.read(optimizer.layout().find_tensor(name), 0, weights);
  return weights;
}

void train_one_step(optimizer_type& optimizer, long step) {
  auto gradients = optimizer.gradients(ss::unit_id{0});
  write_gradients(gradients, step, 1);
  optimizer.reduce(std::move(gradients));
  optimizer.step();
}

/// The weights after that many calls of `train_one_step`, with AdamW's defaults.
std::vector<double> expected_after(long steps) {
  adamw_reference expected(small_size);
  for (long t = 1; t <= steps; ++t) {
    expected.step(t, t, 1, 1e-3, 0.01);
  }
  return expected.w;
}

/// Makes a new folder the current one for as long as it lives, since the snippets' paths are
/// relative. The folder has a model "gpt2", whose one tensor is called `prefix` + "w".
class folder_with_model {
 public:
  explicit folder_with_model(const std::string& prefix) {
    std::filesystem::current_path(folder_.path());
    ss::single_rank alone;
    optimizer_type pretrained(layout_of({{.name = prefix + "w", .shape = {small_size}}}), {},
                              alone);
    pretrained.initialize(fill);
    ss::export_weights<float>(pretrained, "gpt2/model.safetensors");
  }
  folder_with_model(const folder_with_model&) = delete;
  folder_with_model& operator=(const folder_with_model&) = delete;
  ~folder_with_model() { std::filesystem::current_path(before_); }

 private:
  std::filesystem::path before_ = std::filesystem::current_path();
  test::scratch_folder folder_;
};

void train_and_export(optimizer_type& optimizer, long steps) {
  long done = 0;
  if (const auto loaded = ss::load_latest_checkpoint(optimizer, "run")) {
    done = std::stol(loaded->metadata.at("batches"));
  } else {
    ss::load_weights(optimizer, "gpt2");  // or optimizer.initialize(fill)
  }
  while (done < steps) {
    train_one_step(optimizer, ++done);
    if (done % 100 == 0) {
      ss::save_checkpoint(optimizer, "run",
                          {.keep = 3, .metadata = {{"batches", std::to_string(done)}}});
    }
  }
  ss::export_weights<ss::bf16>(optimizer, "out/model.safetensors");
}

}  // namespace

TEST_CASE("zero.md: the loop trains as AdamW does on the ranks' clipped mean gradient") {
  constexpr std::size_t width = 200;  // The unit is too large to be resident.
  constexpr int steps = 4;
  std::array<rank_log, 4> logs;

  ss::layout layout;
  layout.add_unit("block.0", {{.name = "block.0.weight", .shape = {width, width}},
                              {.name = "block.0.bias", .shape = {width}, .decay_factor = 0}});

  ss::run_ranks(4, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>> optimizer(
        layout, {.lr = 1e-3}, ranks, {.max_grad_norm = 1.0});
    optimizer.initialize(fill);  // fill(tensor, first, values): one range at a time

    this_rank = &logs.at(static_cast<std::size_t>(ranks.rank()));
    this_rank->rank = ranks.rank();

    for (int t = 1; t <= steps; ++t) {
      for (const ss::unit_id unit : layout.units()) {
        forward(unit, optimizer.gather(unit));
      }
      for (const ss::unit_id unit : layout.units() | std::views::reverse) {
        const auto weights = optimizer.gather(unit);  // released at the end of the scope
        auto gradients = optimizer.gradients(unit);   // zeroed
        backward(unit, weights, gradients, optimizer.loss_scale());
        optimizer.reduce(std::move(gradients));
      }
      optimizer.set_lr(rate(t));
      const ss::step_report report = optimizer.step();
      record(report);
    }
  });

  const auto norm_at = [&](int t) {
    return 2.5 * std::hypot(norm_of_gradient(width * width, t), norm_of_gradient(width, t));
  };
  adamw_reference weight(width * width);
  adamw_reference bias(width);
  for (int t = 1; t < steps; ++t) {  // The last forward pass comes before the last step.
    weight.step(t, t, 2.5 / norm_at(t), rate(t), 0.01);
    bias.step(t, t, 2.5 / norm_at(t), rate(t), 0);
  }
  for (const rank_log& log : logs) {
    check_close(log.gathered[0], weight.w, bf16_error);
    check_close(log.gathered[1], bias.w, bf16_error);
    REQUIRE(log.reports.size() == steps);
    CHECK(log.reports.back().step == steps);
    CHECK_THAT(log.reports.back().grad_norm, test::WithinRel(norm_at(steps), 1e-6));
    CHECK_THAT(log.reports.back().clip_factor, test::WithinRel(1 / norm_at(steps), 1e-6));
  }
}

TEST_CASE("zero.md: the trainer's own buffers train as AdamW does on the mean gradient") {
  constexpr int steps = 3;
  const ss::layout layout = small_layout();
  std::array<std::vector<float>, 2> trained;

  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    const auto forward_and_backward = [&](std::span<float> gradients, int t) {
      std::ranges::transform(gradients_at<float>(small_size, t), gradients.begin(),
                             [&](float g) { return g * static_cast<float>(2 * ranks.rank()); });
    };
    std::vector<float> weights = initial_weights<float>(layout.parameters());
    std::vector<float> gradients(layout.parameters());

    ss::sharded_optimizer<ss::adamw, ss::precision::fp32, ss::zero<1>> optimizer(
        layout, {.lr = 1e-3}, ranks,
        {.buffers = ss::caller_buffers(std::span{weights}, std::span{gradients})});

    for (int t = 1; t <= steps; ++t) {
      forward_and_backward(gradients, t);
      optimizer.step();  // `weights` is now new, and the same on every rank
    }
    trained.at(static_cast<std::size_t>(ranks.rank())) = weights;
  });

  check_close(trained[0], expected_after(steps), fp32_error);
  CHECK(trained[1] == trained[0]);
}

TEST_CASE("glossary.md: the ranks own the pieces in the picture") {
  ss::layout layout;
  layout.add_unit("first", {{.name = "w", .shape = {900}}, {.name = "b", .shape = {200}}});
  layout.add_unit("second", {{.name = "v", .shape = {700}}});
  std::string pieces;
  for (int rank = 0; rank < 3; ++rank) {
    for (const ss::piece& each : ss::partition(layout, ss::zero<3>{}, rank, 3).owned_pieces()) {
      pieces += layout.tensor(each.tensor).name + "[" + std::to_string(each.range.begin) + ":" +
                std::to_string(each.range.end) + "] ";
    }
    pieces += "| ";
  }
  CHECK(pieces == "w[0:768] | w[768:900] b[0:200] v[0:256] | v[256:700] | ");
}

TEST_CASE("memory.md: the budget, file offload and the plan") {
  const ss::zero_stage stage{3};
  ss::zero_options options;
  options.budget = {.host = ss::parse_bytes("48GiB"), .gpu_reserve = ss::parse_bytes("4GiB")};

  options.offload = ss::offload_options::to(ss::tier::disk, stage, "/nvme/scratch");

  SECTION("the plan has a 64th of Lion's 12 bytes for each parameter, all in files") {
    constexpr std::size_t share = std::size_t{1} << 24U;
    const ss::layout layout = layout_of({{.name = "w", .shape = {64, share}}});

    const ss::job_shape job{.bytes = ss::parameter_bytes::of<ss::lion, ss::precision::mixed_bf16>(),
                            .stage = ss::zero<3>{},
                            .ranks = 64,
                            .on_gpu = true,
                            .options = options};
    const ss::memory_plan plan = ss::plan_memory(layout, job);  // what optimizer.memory() will be

    CHECK(plan.disk ==
          ss::memory_use{.weights = 2 * share, .gradients = 2 * share, .states = 8 * share});
    CHECK(plan.model_state_bytes() == 12 * share);
  }
  SECTION("the options train in files") {
    const test::scratch_folder folder;
    options.offload.folder = folder.path();
    ss::single_rank alone;
    optimizer_type optimizer(small_layout(), {}, alone, options);
    optimizer.initialize(fill);
    train_one_step(optimizer, 1);
    check_close(weights_of(optimizer, "w"), expected_after(1), fp32_error);
    CHECK(optimizer.memory().disk.states >= 12 * small_size);
    CHECK(optimizer.memory().in_memory().states == 0);
  }
}

TEST_CASE("clusters.md: 8 ranks in two replicas each hold a quarter, and add in pairs") {
  const ss::zero_options options{.replicas = 2, .group_size = 2};  // 8 ranks: 2 x 2 groups

  std::vector<std::string> told(8);
  ss::run_ranks(8, [&](ss::thread_communicator& ranks) {
    const optimizer_type optimizer(small_layout(), {}, ranks, options);
    told.at(static_cast<std::size_t>(ranks.rank())) =
        std::to_string(optimizer.partition().world_size()) + ", " + optimizer.exchange();
  });
  CHECK(told[7] == "4, copying, because there are several replicas; sums in groups of 2");
}

TEST_CASE("checkpoints.md: a run starts from a model, and resumes from its last checkpoint") {
  const folder_with_model here("");
  ss::single_rank alone;
  optimizer_type first(small_layout(), {}, alone);
  train_and_export(first, 250);
  check_close(weights_of(first, "w"), expected_after(250), 5 * fp32_error);

  std::filesystem::remove_all("gpt2");  // So the second run cannot start again.
  optimizer_type second(small_layout(), {}, alone);
  train_and_export(second, 400);
  CHECK(second.step_count() == 400);
  check_close(weights_of(second, "w"), expected_after(400), 5 * fp32_error);
  CHECK(ss::list_checkpoints("run").size() == 3);

  ss::load_weights(first, "out");
  check_close(weights_of(first, "w"), expected_after(400), bf16_error);
}

TEST_CASE(
    "checkpoints.md: a save in the background is of its own step, and a changed model resumes") {
  const folder_with_model here("");
  ss::single_rank alone;
  optimizer_type optimizer(small_layout(), {}, alone);
  optimizer.initialize(fill);
  constexpr long steps = 101;

  for (long t = 1; t <= steps; ++t) {
    train_one_step(optimizer, t);
    if (t % 100 == 0) {
      ss::save_checkpoint(optimizer, "run", {.keep = 3, .background = true});
    }
  }
  ss::finish_saving(optimizer);

  optimizer = optimizer_type(
      layout_of({{.name = "w", .shape = {small_size}}, {.name = "head", .shape = {small_size}}}),
      {}, alone);
  optimizer.initialize(fill);
  const auto loaded = ss::load_latest_checkpoint(optimizer, "run", {.allow_changes = true});

  CHECK(loaded.value_or(ss::loaded_checkpoint{}).warnings.size() == 1);
  check_close(weights_of(optimizer, "w"), expected_after(100), 5 * fp32_error);
}

TEST_CASE("checkpoints.md: tensors load under other names, and a new one keeps its values") {
  const folder_with_model here("transformer.");
  ss::single_rank alone;
  optimizer_type optimizer(
      layout_of({{.name = "w", .shape = {small_size}}, {.name = "head", .shape = {small_size}}}),
      {}, alone);
  optimizer.initialize([](auto, auto, auto values) { std::ranges::fill(values, 9.0F); });

  const ss::loaded_weights report = ss::load_weights(
      optimizer, "gpt2",
      {.name_in_file = [](const std::string& name) { return "transformer." + name; },
       .may_be_missing = [](const ss::tensor_spec& tensor) { return tensor.name == "head"; }});

  CHECK(report.missing.size() == 1);
  CHECK(report.unused.empty());
  CHECK(weights_of(optimizer, "w") == initial_weights<float>(small_size));
  CHECK(weights_of(optimizer, "head") == std::vector(small_size, 9.0F));
}

}  // namespace docs
