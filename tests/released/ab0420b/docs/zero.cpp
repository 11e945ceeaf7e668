// The snippets of docs/zero.md, docs/memory.md and docs/checkpoints.md.

#include <cstddef>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include <shardstep/io.hpp>
#include <shardstep/shardstep.hpp>

namespace ss = shardstep;

namespace docs {

using optimizer_type = ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>>;

void fill(ss::tensor_id tensor, std::size_t first, std::span<float> values);
void forward(ss::unit_id unit, const optimizer_type::weights_view& weights);
void backward(ss::unit_id unit, const optimizer_type::weights_view& weights,
              optimizer_type::gradients_view& gradients, double loss_scale);
double rate(int step);
void record(const ss::step_report& report);
void train_one_step(optimizer_type& optimizer, long step);

void loop(int width, int steps) {
  ss::layout layout;
  layout.add_unit("block.0", {{.name = "block.0.weight", .shape = {width, width}},
                              {.name = "block.0.bias", .shape = {width}, .decay_factor = 0}});

  ss::run_ranks(4, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>> optimizer(
        layout, {.lr = 1e-3}, ranks, {.max_grad_norm = 1.0});
    optimizer.initialize(fill);  // fill(tensor, first, values): one range at a time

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
}

ss::memory_plan planned(const ss::layout& layout, ss::zero_stage stage) {
  ss::zero_options options;
  options.budget = {.host = ss::parse_bytes("48GiB"), .gpu_reserve = ss::parse_bytes("4GiB")};

  options.offload = ss::offload_options::to(ss::tier::disk, stage, "/nvme/scratch");

  const ss::job_shape job{.bytes = ss::parameter_bytes::of<ss::lion, ss::precision::mixed_bf16>(),
                          .stage = ss::zero<3>{},
                          .ranks = 64,
                          .on_gpu = true,
                          .options = options};
  const ss::memory_plan plan = ss::plan_memory(layout, job);  // what optimizer.memory() will be
  return plan;
}

void checkpoints(optimizer_type& optimizer, long steps) {
  long done = 0;
  if (const auto loaded = ss::load_latest_checkpoint(optimizer, "run")) {
    done = std::stol(loaded->metadata.at("batches"));
  } else {
    ss::load_weights(optimizer, "gpt2");  // or optimizer.initialize(fill)
  }
  while (done < steps) {
    train_one_step(optimizer, ++done);
    if (done % 1000 == 0) {
      ss::save_checkpoint(optimizer, "run",
                          {.keep = 3, .metadata = {{"batches", std::to_string(done)}}});
    }
  }
  ss::export_weights<ss::bf16>(optimizer, "out/model.safetensors");
}

std::size_t renamed(optimizer_type& optimizer) {
  const ss::loaded_weights report = ss::load_weights(
      optimizer, "gpt2",
      {.name_in_file = [](const std::string& name) { return "transformer." + name; },
       .allow_missing = true});  // new tensors, such as a head, keep what initialize gave
  return report.unused.size();
}

}  // namespace docs
